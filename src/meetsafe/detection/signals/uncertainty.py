"""Uncertainty under dropout before the last linear layer (Feinman et al. 2017)."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.models.classifier.layers import LOGITS

PASSES = 50


class Uncertainty(Signal):
    """The total variance of the softmax over stored dropout masks, with a dropout rate of 0.5.

    Only the last linear layer is run again for each mask. In a model without such a layer, dropout
    is applied to the logits.
    """

    kind = "uncertainty"
    names = ("uncertainty",)
    learned = ("chosen_layer",)
    fitted = ("changes", "sign")
    changes: Tensor
    sign: Tensor

    chosen_layer = LOGITS

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.chosen_layer,)

    def fit(self, fitting: FittingSet) -> None:
        classifier = fitting.classifier
        self.chosen_layer = classifier.description.head_input
        trace = classifier.trace(classifier.probe(), self.layers)
        features = trace.features[self.chosen_layer].flatten(1)
        # Dropout doubles a feature or zeroes it, so the feature changes by plus or minus itself.
        kept = torch.randint(2, (PASSES, features.shape[1]), generator=fitting.generator)
        self.changes = (2.0 * kept - 1).to(features.device)
        # A model trained on reverse cross-entropy negates what the layer gives.
        agreement = (
            self._through_head(features, classifier).diff(dim=0) * trace.logits.diff(dim=0)
        ).sum()
        self.sign = torch.where(agreement < 0, -1.0, 1.0)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        changed = trace.features[self.chosen_layer].flatten(1)[:, None] * self.changes
        passes = trace.logits[:, None] + self.sign * self._through_head(changed, classifier)
        return passes.double().softmax(2).var(1, correction=0).sum(1, keepdim=True)

    def _through_head(self, features: Tensor, classifier: Classifier) -> Tensor:
        if self.chosen_layer == LOGITS:
            return features
        path = classifier.description.layers[self.chosen_layer].path
        weight = classifier.module.get_parameter(f"{path}.weight")
        outputs = features @ weight.detach().to(features.device, torch.float32).T
        return outputs if len(weight) > 1 else torch.cat([0 * outputs, outputs], -1)
