"""When an audit stops, and intervals that hold wherever it does."""

import math
from dataclasses import dataclass, field
from time import monotonic

from meetsafe.ops.rates import RISK, Rate, rate_of
from meetsafe.team import ALONE, Team


@dataclass(frozen=True)
class Clock:
    """The time that an audit may take, in seconds from when the clock was made."""

    seconds: float = math.inf
    began: float = field(default_factory=lambda: monotonic())

    def used(self, team: Team = ALONE) -> float:
        """Return the share of the time that is gone. All the processes of a team get the same."""
        return max(team.gather((monotonic() - self.began) / self.seconds))


@dataclass(frozen=True)
class Looks:
    """The counts of images at which an audit may stop, which are fixed before it starts.

    An audit that may stop early could stop just when its interval is wrong. The 5% risk is
    therefore divided among the looks: half for the last, and half shared equally by the others.
    With a chance of 95%, the intervals of all the looks then hold at once.

    Attributes:
        total: The most images to attack.
        size: The number of images in each round.
        may_stop: Whether the audit may stop before the last round.
    """

    total: int
    size: int
    may_stop: bool

    @property
    def rounds(self) -> list[range]:
        return [range(self.total)[at : at + self.size] for at in range(0, self.total, self.size)]

    def risk_at(self, done: int) -> float:
        earlier = len(self.rounds) - 1
        if not self.may_stop or earlier == 0:
            return RISK
        return RISK / 2 if done == self.total else RISK / 2 / earlier

    def rate(self, count: int, done: int) -> Rate:
        return rate_of(count, done, self.risk_at(done))


def is_below(measured: Rate, limit: float) -> bool:
    """Whether the whole interval is at or below the limit."""
    return measured["high"] is not None and measured["high"] <= limit


def is_above(measured: Rate, limit: float) -> bool:
    """Whether the whole interval is above the limit."""
    return measured["low"] is not None and measured["low"] > limit
