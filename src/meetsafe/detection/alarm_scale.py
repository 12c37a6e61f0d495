"""Putting alarms on one scale, so that each raises its own share of the false alarms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from meetsafe.support.parts import Part

# An alarm's unit is the distance to the level that this many times as many clean images exceed.
WIDER = 5
FEWEST_ROWS, TIE = 1.5, 1e-9


class AlarmScale(Part):
    """Shifts and scales each alarm so that its share of clean images lies above 0."""

    fitted = ("zero", "unit")
    zero: Tensor
    unit: Tensor

    def fit(self, alarms: Tensor, shares: Sequence[float]) -> None:
        """Learn from the alarms of clean images, given the share of them that each may flag."""
        pairs = zip(alarms.unbind(1), shares, strict=True)
        self.zero, self.unit = torch.stack([_scale(*pair) for pair in pairs], 1).unbind()

    def forward(self, alarms: Tensor) -> Tensor:
        return (alarms - self.zero) / self.unit


def _scale(column: Tensor, share: float) -> Tensor:
    """Return the value that this share of the column exceeds, and the column's unit."""
    seen = max(share, FEWEST_ROWS / len(column))
    # The unit must span a few rows, however small the share.
    wider = min(0.9, max(WIDER * seen, seen + WIDER / len(column)))
    zero, lower = column.quantile(column.new_tensor([1 - seen, 1 - wider]))
    if zero - lower <= TIE * zero.abs():  # Many rows tie, and none of them may be near an alarm.
        return torch.stack([zero + 1, torch.ones_like(zero)])
    # Beyond what so few rows can show, the tail is taken as exponential.
    return torch.stack([zero + (zero - lower) * math.log(seen / share, WIDER), zero - lower])
