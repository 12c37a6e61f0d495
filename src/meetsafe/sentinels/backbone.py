"""A sentinel made from a pretrained network and the clean images, with no labels."""

import copy
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.data.images import ImageSet
from meetsafe.models.backbones import AUTO, is_photo, load_backbone, unlike
from meetsafe.models.classifier import Execution, Trace
from meetsafe.models.classifier.setup import checked
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike
from meetsafe.ops.kernel_ridge import fit_ridge, kernel
from meetsafe.ops.margins import agreement, margin, merged
from meetsafe.sentinels.base import Request, Sentinel
from meetsafe.support.storage import PathLike

MANY_CLASSES = 1000
# How much of the model's own margin the sentinel is expected to match, in their own deviations.
EXPECTED_SHARE = 0.6


class BackboneSentinel(Sentinel):
    """A frozen, pretrained network of another family, with a head that imitates the model.

    An attack that was made for the model seldom moves this network to the same wrong class. The
    head is a kernel ridge regression from the backbone's outputs to the model's probabilities. If
    the backbone already gives the model's classes and agrees more often, no head is used.

    Its first value is minus its probability for the model's label. The second is `c * m - s`, where
    m is the model's margin for that label and s is the sentinel's. It finds a model that is far
    surer than the sentinel, as it is after an attack toward a similar class. This sentinel does
    not resist an attacker who knows the guard.
    """

    kind = "backbone"
    argument = "backbone"
    fitted = ("centre", "references", "targets", "weights", "prior", "margin_ratio")
    centre: Tensor
    references: Tensor
    targets: Tensor
    weights: Tensor
    prior: Tensor
    margin_ratio: Tensor

    @classmethod
    def build(cls, request: Request) -> list[Self]:
        """Return one if a backbone is named, or by default for `default` on photos."""
        guarded, backbone = request.guarded, request.backbone
        if backbone == AUTO:
            wanted = request.detector == "default" and is_photo(guarded.geometry)
            backbone = unlike(guarded.module) if wanted else None
        if backbone is None:
            return []
        network = load_backbone(backbone, guarded.module_device)
        return [
            cls(
                checked(network, guarded.geometry, guarded.seed, None), "backbone", request.harmless
            )
        ]

    @staticmethod
    def load_network(
        model: ModelLike, weights: PathLike | None, device: str | torch.device | None
    ) -> Model:
        return load_backbone(model, device)

    @property
    def names(self) -> list[str]:
        return [self.name, f"{self.name}-drop"]

    def fit(self, images: ImageSet, logits: Tensor, execution: Execution) -> Tensor:
        batches = images.tracked("Running the backbone")
        outputs = torch.cat([self.outputs(b.to(logits.device), execution) for b in batches])
        if not outputs.isfinite().all():
            raise ValueError("the backbone gives NaN or infinite outputs; choose another")
        labels, self.targets = logits.argmax(1), logits.softmax(1)
        features = self._features(outputs)
        self.centre = features.mean(0)
        self.references = F.normalize(features - self.centre)
        scores = self._learn()
        if outputs.shape == logits.shape and agreement(outputs, labels) >= agreement(
            scores, labels
        ):
            scores, self.references = outputs, outputs.new_empty(0)
            self.targets, self.weights = outputs.new_empty(0), outputs.new_empty(0)
        self.agreement = agreement(scores, labels)
        ratio = margin(scores, labels).std() / margin(logits, labels).std()
        self.margin_ratio = EXPECTED_SHARE * ratio.nan_to_num(0, 0, 0)
        return self.forward(scores, Trace(logits, labels))

    def without(self, rows: Tensor) -> Self:
        if len(self.references) == 0:
            return self
        other = copy.deepcopy(self, {id(self.classifier): self.classifier})
        kept = ~torch.isin(torch.arange(len(self.references)), rows)
        other.references, other.targets = self.references[kept], self.targets[kept]
        other._learn()
        return other

    def class_scores(self, images: Tensor, execution: Execution) -> Tensor:
        scores = self.outputs(images, execution)
        if len(self.references):
            features = F.normalize(self._features(scores) - self.centre)
            scores = kernel(features, self.references) @ self.weights + self.prior
        return scores

    def forward(self, scores: Tensor, trace: Trace) -> Tensor:
        are_logits = len(self.references) == 0
        logits, column_of = merged(trace.logits, self.harmless)
        scores, _ = merged(scores, self.harmless, torch.logsumexp if are_logits else torch.sum)
        label = column_of[trace.label]
        belief = (scores.softmax(1) if are_logits else scores).gather(1, label[:, None])[:, 0]
        drop = self.margin_ratio * margin(logits, label) - margin(scores, label)
        return torch.stack([-belief, drop], 1)

    def _learn(self) -> Tensor:
        """Fit the head, and return the scores that each reference gets when it is left out."""
        self.prior = self.targets.mean(0)
        self.weights, left_out = fit_ridge(self.references, self.targets - self.prior)
        return left_out + self.prior

    def _features(self, outputs: Tensor) -> Tensor:
        if (
            outputs.shape[1] < MANY_CLASSES
            or getattr(self.classifier.module, "num_classes", 1) == 0
        ):
            return outputs
        # Among so many classes, the likely ones say what is in an image, and the rest is noise.
        return (F.layer_norm(outputs, outputs.shape[1:]) - 1).relu()
