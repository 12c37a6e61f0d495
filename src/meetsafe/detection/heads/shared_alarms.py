"""Dividing the alarm rate between a sentinel and another detector."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meetsafe.detection.heads.base import Head, StandardisingHead

SENTINEL_SHARE = 0.83
# A column's unit is the distance to where this many times as many clean images would exceed it.
WIDER = 5
FEWEST_ROWS, TIE = 1.5, 1e-9


class SharedAlarms(Head):
    """The last value is the sentinel's, and the others go to the `inner` head.

    Only the sentinel stops an attacker who knows the guard, so it gets most of the alarm `rate`.
    The inner head's columns share the rest, counted on the images that the sentinel passes.
    """

    kind = "shared-alarms"
    settings = ("inner", "rate")
    fitted = ("zero", "unit")
    zero: Tensor
    unit: Tensor

    def __init__(self, inner: Head | Mapping[str, Any], rate: float) -> None:
        super().__init__()
        self.head, self.rate = inner if isinstance(inner, Head) else Head.rebuild(inner), rate
        self.supervised, self.tolerant = self.head.supervised, self.head.tolerant
        self.refit_images = self.head.refit_images

    @property
    def inner(self) -> dict[str, Any]:
        return self.head.describe()

    def aim_at(self, rate: float) -> None:
        self.rate = rate

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        for_inner = values
        if isinstance(self.head, StandardisingHead):
            # A learned head flatters its own images, and would take the sentinel's share.
            for_inner, values = values[::2], values[1::2]
        self.head.fit(for_inner[:, :-1], attacked[:, :-1], seed)
        columns = self._columns(values)
        own = _scale(columns[:, -1], SENTINEL_SHARE * self.rate)
        passed = columns[columns[:, -1] <= own[0], :-1].unbind(1)
        portions = self.head.portions or [1] * len(passed)
        each = (1 - SENTINEL_SHARE) * self.rate / sum(portions)
        others = [_scale(c, each * portion) for c, portion in zip(passed, portions, strict=True)]
        self.zero, self.unit = torch.stack([*others, own], 1).unbind()

    def forward(self, values: Tensor) -> Tensor:
        return (self._columns(values) - self.zero) / self.unit

    def last_value_at(self, score: float) -> float:
        """The sentinel's value that gives this score."""
        return float(self.zero[-1] + score * self.unit[-1])

    def blame(self, values: Tensor) -> Tensor:
        columns = self.forward(values)
        by_inner = columns.argmax(1) < columns.shape[1] - 1
        return self.head.blame(values[:, :-1]).where(by_inner, values.shape[1] - 1)

    def _columns(self, values: Tensor) -> Tensor:
        return torch.cat([self.head.forward(values[:, :-1]), values[:, -1:]], 1)


def _scale(column: Tensor, share: float) -> Tensor:
    """The value that this share of the column exceeds, and its unit."""
    seen = max(share, FEWEST_ROWS / len(column))
    # The unit must span a few rows, however small the share.
    wider = min(0.9, max(WIDER * seen, seen + WIDER / len(column)))
    zero, lower = column.quantile(column.new_tensor([1 - seen, 1 - wider]))
    if zero - lower <= TIE * zero.abs():  # Many rows tie, and none of them may be near an alarm.
        return torch.stack([zero + 1, torch.ones_like(zero)])
    # Beyond what so few rows can show, the tail is taken as exponential.
    return torch.stack([zero + (zero - lower) * math.log(seen / share, WIDER), zero - lower])
