"""Counts of images over time, in memory that does not grow with the traffic."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from meetsafe.guard.verdict import Row
from meetsafe.service.schema import Period

# For each period, the seconds in a step and the number of steps.
PERIODS: dict[Period, tuple[int, int]] = {"hour": (60, 60), "day": (1800, 48), "week": (10800, 56)}


@dataclass
class Tally:
    """The images of some stretch of time. `images` and `flags` count them by label."""

    images: Counter[int] = field(default_factory=Counter)
    flags: Counter[int] = field(default_factory=Counter)
    signals: Counter[str] = field(default_factory=Counter)
    errors: int = 0
    drift: bool = False

    def count(self, row: Row) -> None:
        if "error" in row:
            self.errors += 1
            return
        self.images[row["label"]] += 1
        if row["flagged"]:
            self.flags[row["label"]] += 1
            self.signals[row["signal"]] += 1

    def add(self, other: "Tally") -> None:
        self.images.update(other.images)
        self.flags.update(other.flags)
        self.signals.update(other.signals)
        self.errors += other.errors
        self.drift |= other.drift

    @staticmethod
    def sum(tallies: Iterable["Tally"]) -> "Tally":
        total = Tally()
        for tally in tallies:
            total.add(tally)
        return total


class History:
    """Keeps a tally for each recent step of each period."""

    def __init__(self) -> None:
        self._steps: dict[Period, dict[int, Tally]] = {period: {} for period in PERIODS}

    def add(self, tally: Tally, now: float) -> None:
        for period, (seconds, _) in PERIODS.items():
            kept, start = self._steps[period], int(now // seconds) * seconds
            if start not in kept:
                kept = self._steps[period] = self.steps(period, now)
            kept[start].add(tally)

    def steps(self, period: Period, now: float) -> dict[int, Tally]:
        """Return the tally of each step, by the time at which it starts, oldest first."""
        seconds, count = PERIODS[period]
        last = int(now // seconds)
        starts = (step * seconds for step in range(last - count + 1, last + 1))
        return {start: self._steps[period].get(start) or Tally() for start in starts}
