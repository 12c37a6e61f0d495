"""The largest of several signals, each measured against its own clean tail."""

import torch
from torch import Tensor

from meetsafe.detection.heads.base import Head

TAIL = (0.8, 0.98)


class TailMaximum(Head):
    """Scales each signal to 0 at its clean 80th percentile and 1 at its 98th.

    Unlike a density, the maximum remembers which direction is the suspicious one.
    """

    kind = "tail-maximum"
    fitted = ("zero", "unit")
    refit_images = 50
    zero: Tensor
    unit: Tensor

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        self.zero, one = values.quantile(values.new_tensor(TAIL), dim=0)
        # A signal whose tail is flat has no scale there, so its whole range stands in.
        span = values.amax(0) - values.amin(0)
        self.unit = torch.where(one > self.zero, one - self.zero, torch.where(span > 0, span, 1.0))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.zero) / self.unit

    def blame(self, values: Tensor) -> Tensor:
        return self.forward(values).argmax(1)
