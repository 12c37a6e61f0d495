"""Summed tails that forgive the noise which any camera adds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meetsafe.detection.heads.summed_tails import SummedTails

# A column counts up to this level, and again beyond what this share of noisy images reach.
COUNTED, FORGIVEN = 0.2, 0.95


class TolerantTails(SummedTails):
    """Each `forgiving` column is flat from a little way into its clean tail up to noise's level.

    So a quiet image still counts as less suspicious, but faint noise alone raises no alarm.
    """

    kind = "tolerant-tails"
    settings = ("groups", "forgiving", "portions")
    fitted = ("slack",)
    tolerant = True
    slack: Tensor

    def __init__(
        self,
        groups: Sequence[Sequence[int]],
        forgiving: Sequence[int],
        portions: Sequence[float] = (),
    ) -> None:
        super().__init__(groups)
        self.forgiving, self.portions = list(forgiving), list(portions)

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        self.columns.fit(values, attacked, seed)
        self.slack = torch.zeros_like(self.columns.zero)
        reached = (self.columns.forward(attacked).quantile(FORGIVEN, dim=0) - COUNTED).relu()
        self.slack[self.forgiving] = reached[self.forgiving]
        self.sums.fit(self._summed(values), attacked, seed)
        # A lone column has its scale, and a second one would undo the slack.
        alone = [len(group) == 1 for group in self.groups]
        self.sums.zero[alone], self.sums.unit[alone] = 0.0, 1.0

    def scaled(self, values: Tensor) -> Tensor:
        columns = self.columns.forward(values)
        # The flat part must tie to the last bit, in ONNX too, which rounds plain numbers.
        counted = columns.new_tensor([COUNTED])
        return columns.minimum(counted) + (columns - counted - self.slack).relu()
