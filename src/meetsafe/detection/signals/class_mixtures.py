"""A Gaussian mixture of hidden units for each class (I-Defender; Zheng and Hong 2018)."""

from typing import Any

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import HiddenUnits
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.mixtures import Gaussians, fit_gaussians

# Classes with fewer images share one mixture of all images.
FEWEST_IMAGES = 40
THRESHOLD_SHARE, THRESHOLD_QUANTILE = 0.25, 0.9
# Units behind a ReLU are often exactly zero throughout a class.
RIDGE = 1e-3


class ClassMixtures(HiddenUnits):
    """The negative log-density under the predicted class, less that class's own threshold."""

    kind = "class-mixtures"
    names = ("class-surprise",)
    fitted = (*HiddenUnits.fitted, *Gaussians._fields, "thresholds", "mixture_of")
    log_weights: Tensor
    means: Tensor
    precision_roots: Tensor
    thresholds: Tensor
    mixture_of: Tensor

    def __init__(self, components: int = 8, **units: Any) -> None:
        super().__init__(**units)
        self.components = components

    def fit(self, fitting: FittingSet) -> None:
        points, classes = self.choose_units(fitting)
        has_own = classes.bincount(minlength=fitting.classifier.classes.count) >= FEWEST_IMAGES
        self.mixture_of = has_own.cumsum(0) * has_own
        groups = [points, *(points[classes == index] for index in has_own.nonzero()[:, 0])]
        columns = zip(*(self._fit_one(g, fitting.classifier.seed) for g in groups), strict=True)
        self.log_weights, self.means, self.precision_roots, self.thresholds = map(
            torch.stack, columns
        )

    def _fit_one(self, points: Tensor, seed: int) -> tuple[Tensor, ...]:
        split = round(THRESHOLD_SHARE * len(points))
        found = fit_gaussians(points[split:], self.components, seed, RIDGE)
        threshold = found.negative_log_density(points[:split]).quantile(THRESHOLD_QUANTILE)
        # Pad with components of zero weight, so that all mixtures have the same size.
        places = torch.arange(self.components, device=points.device)
        padded = Gaussians(*(part[places % len(part)] for part in found))
        log_weights = padded.log_weights.masked_fill(places >= len(found.means), -torch.inf)
        return log_weights, padded.means, padded.precision_roots, threshold

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        own = self.mixture_of[trace.label]
        gaussians = Gaussians(self.log_weights[own], self.means[own], self.precision_roots[own])
        scores = gaussians.negative_log_density(self.standardised(images, trace))
        return (scores - self.thresholds[own])[:, None]
