"""Dividing the alarm rate among a guard's alarms, by what each one catches."""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from meetsafe.detection.alarm_scale import zero_and_unit
from meetsafe.sentinels.robust import USUAL_SHARE

# What robust sentinels leave is handed out in this many equal parts, and each alarm gets one.
PARTS = 40
# Only robust sentinels stop an attacker who knows the guard. They get the largest of these shares
# that leaves the guard no worse overall, and costs no single attack more than these many points.
ROBUST_SHARES, MOST_LOST = (USUAL_SHARE, 0.83, 0.65, 0.45, 0.25, 0.1, 0.02), 0.15
# In an alarm's unit: an image this near the threshold counts as partly caught. That steadies
# choices that rest on a few dozen images.
SOFTNESS = 0.15
# How strongly shares are drawn toward equal ones, for the attacks that were not tried.
EVENNESS = 0.004

Shares = dict[int, float]


class ShareSearch:
    """Finds shares of the alarm rate under which few attacked images are missed.

    Args:
        clean: The unscaled alarms of clean images, shaped (images, alarms).
        attacked: The same for the images of each attack.
        rate: The whole alarm rate.
        robust: The columns that belong to robust sentinels.
    """

    def __init__(
        self, clean: Tensor, attacked: Sequence[Tensor], rate: float, robust: Sequence[int]
    ) -> None:
        self._clean, self._rate, self._robust = clean.cpu(), rate, list(robust)
        self._attacked = torch.cat([clean[:0], *attacked]).cpu()
        self._sizes = [len(each) for each in attacked]
        self._passed, self._scaled = cache(self._passed_by_robust), cache(self._scaled_column)

    def best(self, alarms: Sequence[int]) -> Shares:
        """Return a share for each of these alarms and for each robust one. They add up to 1."""
        alone = self._divided(alarms, 0.0)
        for reserved in ROBUST_SHARES if self._robust else ():
            shares = self._divided(alarms, reserved)
            lost = self.missed(shares) - self.missed(alone)
            if self._loss(shares) <= self._loss(alone) + 0.01 and bool((lost <= MOST_LOST).all()):
                break
        return shares if self._robust else alone

    def _loss(self, shares: Shares) -> float:
        """Return a mean of the attacks' miss rates that the worst ones dominate."""
        return float(self.missed(shares).pow(4).mean() ** 0.25) if self._sizes else 0.0

    def _divided(self, alarms: Sequence[int], reserved: float) -> Shares:
        """Hand out the parts, each time where they help most for their number."""
        counts, total = dict.fromkeys(alarms, 1), max(PARTS, len(alarms))
        fixed = {alarm: reserved / len(self._robust) for alarm in self._robust if reserved}

        def shares(counts: dict[int, int]) -> Shares:
            return fixed | {
                alarm: (1 - reserved) * count / total for alarm, count in counts.items()
            }

        def cost(counts: dict[int, int]) -> float:
            return self._loss(shares(counts)) - EVENNESS * sum(map(math.log, counts.values()))

        while left := total - sum(counts.values()):
            # One part may move no threshold past an image, so several at once are tried too.
            moves = [(a, parts) for a in alarms for parts in (1, 3, 9, 27) if parts <= left]
            now = cost(counts)
            gains = [(now - cost(counts | {a: counts[a] + parts})) / parts for a, parts in moves]
            alarm, parts = moves[gains.index(max(gains))]
            counts[alarm] += parts
        return shares(counts)

    def missed(self, shares: Shares) -> Tensor:
        """Return the share of each attack's images that no alarm catches."""
        each = shares.get(self._robust[0], 0.0) if self._robust else 0.0
        columns = [self._scaled(alarm, share, each) for alarm, share in shares.items()]
        missed = (-torch.stack(columns).amax(0) / SOFTNESS).sigmoid()
        return torch.tensor([float(part.mean()) for part in missed.split(self._sizes) if len(part)])

    def _scaled_column(self, alarm: int, share: float, robust_share: float) -> Tensor:
        counted = self._clean if alarm in self._robust else self._clean[self._passed(robust_share)]
        zero, unit = zero_and_unit(counted[:, alarm], share * self._rate)
        scaled: Tensor = (self._attacked[:, alarm] - zero) / unit
        return scaled

    def _passed_by_robust(self, share: float) -> Tensor:
        """The other alarms' shares are counted on the images that robust sentinels pass."""
        passed = torch.ones(len(self._clean), dtype=torch.bool)
        for column in self._clean.T[self._robust] if share else ():
            passed &= column <= zero_and_unit(column, share * self._rate)[0]
        return passed
