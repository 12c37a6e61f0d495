"""Putting alarms on one scale, so that each raises its own share of the false alarms."""

import math

import torch
from torch import Tensor

from meetsafe.support.parts import Part

# An alarm's unit is the distance to the level that this many times as many clean images exceed.
WIDER = 5
FEWEST_ROWS, TIE = 1.5, 1e-9


class AlarmScale(Part):
    """Shifts and scales alarms. `shares` holds each one's part of the alarm rate."""

    fitted = ("shares", "zero", "unit")
    shares: Tensor
    zero: Tensor
    unit: Tensor

    def fit(self, alarms: Tensor, rate: float) -> None:
        """Put 0 where each column's part of this rate of clean images lies above it."""
        pairs = zip(alarms.unbind(1), (rate * self.shares).tolist(), strict=True)
        self.zero, self.unit = torch.stack([zero_and_unit(*pair) for pair in pairs], 1).unbind()

    def forward(self, alarms: Tensor) -> Tensor:
        return (alarms - self.zero) / self.unit


def zero_and_unit(column: Tensor, share: float) -> Tensor:
    """Return the value that this share of the column exceeds, and the column's unit."""
    seen = max(share, FEWEST_ROWS / len(column))
    # The unit must span a few rows, however small the share.
    wider = min(0.9, max(WIDER * seen, seen + WIDER / len(column)))
    zero, lower = column.quantile(column.new_tensor([1 - min(seen, wider), 1 - wider]))
    # Where several rows tie, none of them may be near an alarm.
    if zero - lower <= TIE * zero.abs() or ((column - zero).abs() <= TIE * zero.abs()).sum() > 2:
        return torch.stack([zero + 1, torch.ones_like(zero)])
    # Beyond what so few rows can show, the tail is taken as exponential.
    return torch.stack([zero + (zero - lower) * math.log(seen / share, WIDER), zero - lower])
