"""The model's own confidence."""

from torch import Tensor

from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.margins import margin


class LowMargin(Signal):
    """Minus the predicted class's logit margin. Least-norm attacks stop just past the boundary."""

    kind = "margin"
    names = ("low-margin",)
    tolerates_rounding = True

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        return -margin(trace.logits, trace.label)[:, None]
