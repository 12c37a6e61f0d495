"""Feature squeezing (Xu et al. 2018)."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.squeezers import median_2x2, reduce_bits


class Squeezing(Signal):
    """The l1 change in the softmax under bit reduction or a 2x2 median, whichever is larger.

    Unless `bits` is given, line art gets one bit and everything else five.
    """

    kind = "squeezing"
    names = ("squeezing",)
    tolerates_rounding = True
    settings = ("bits",)
    learned = ("chosen_bits",)

    def __init__(self, bits: int = 0) -> None:
        super().__init__()
        self.bits = self.chosen_bits = bits

    def fit(self, fitting: FittingSet) -> None:
        self.chosen_bits = self.bits or (1 if fitting.is_line_art else 5)

    def views(self, images: Tensor) -> list[Tensor]:
        return [reduce_bits(images, self.chosen_bits), median_2x2(images)]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        original = trace.logits.softmax(1)
        changes = [
            (logits.softmax(1) - original).abs().sum(1)
            for logits in self.view_logits(images, trace, classifier)
        ]
        return torch.maximum(*changes)[:, None]
