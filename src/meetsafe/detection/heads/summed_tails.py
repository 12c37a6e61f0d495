"""The largest of several sums of signals."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.detection.heads.base import Head
from meetsafe.detection.heads.tail_maximum import TailMaximum


class SummedTails(Head):
    """As `TailMaximum`, but the columns in each of `groups` are first added up.

    Two independent signs that are each too faint for an alarm then raise one together.
    """

    kind = "summed-tails"
    settings: ClassVar[tuple[str, ...]] = ("groups",)
    refit_images = TailMaximum.refit_images

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.groups = [list(group) for group in groups]
        self.columns, self.sums = TailMaximum(), TailMaximum()

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        self.columns.fit(values, attacked, seed)
        self.sums.fit(self._summed(values), attacked, seed)

    def forward(self, values: Tensor) -> Tensor:
        return self.sums.forward(self._summed(values))

    def blame(self, values: Tensor) -> Tensor:
        """The largest column of the largest sum."""
        in_largest = self._members(values)[self.forward(values).argmax(1)] > 0
        return self.scaled(values).where(in_largest, -torch.inf).argmax(1)

    def scaled(self, values: Tensor) -> Tensor:
        return self.columns.forward(values)

    def _members(self, values: Tensor) -> Tensor:
        columns = range(values.shape[1])
        return values.new_tensor([[float(c in group) for c in columns] for group in self.groups])

    def _summed(self, values: Tensor) -> Tensor:
        return self.scaled(values) @ self._members(values).T
