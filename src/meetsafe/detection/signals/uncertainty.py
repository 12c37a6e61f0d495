"""Uncertainty under dropout before the last linear layer (Feinman et al. 2017)."""

import torch
from torch import Tensor

from meetsafe.detection.signals.base import Lesson, Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.models.classifier.layers import LOGITS

PASSES = 50


class Uncertainty(Signal):
    """The softmax's total variance over stored masks, which drop half of the features.

    The last layer is linear, so the passes need no more of the model than its weights there. A
    model with no such layer has its logits dropped instead.
    """

    kind = "uncertainty"
    names = ("uncertainty",)
    settings = ("layer",)
    fitted = ("changes", "sign")
    changes: Tensor
    sign: Tensor

    def __init__(self, layer: str = LOGITS) -> None:
        super().__init__()
        self.layer = layer

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.layer,)

    def fit(self, lesson: Lesson) -> None:
        classifier = lesson.classifier
        self.layer = classifier.head_input()
        trace = classifier.trace(classifier.probe(), self.layers)
        features = trace.features[self.layer].flatten(1)
        # Dropout doubles a feature or zeroes it: a change of plus or minus itself.
        kept = torch.randint(2, (PASSES, features.shape[1]), generator=lesson.generator)
        self.changes = (2.0 * kept - 1).to(features.device)
        # A model trained on reverse cross-entropy negates what the layer gives.
        agreement = (
            self._through_head(features, classifier).diff(dim=0) * trace.logits.diff(dim=0)
        ).sum()
        self.sign = torch.where(agreement < 0, -1.0, 1.0)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        changed = trace.features[self.layer].flatten(1)[:, None] * self.changes
        passes = trace.logits[:, None] + self.sign * self._through_head(changed, classifier)
        return passes.double().softmax(2).var(1, correction=0).sum(1, keepdim=True)

    def _through_head(self, features: Tensor, classifier: Classifier) -> Tensor:
        if self.layer == LOGITS:
            return features
        weight = classifier.module.get_parameter(f"{classifier.layers[self.layer].path}.weight")
        outputs = features @ weight.detach().float().T
        return outputs if len(weight) > 1 else torch.cat([0 * outputs, outputs], -1)
