"""The Mahalanobis distance of the logits to the nearest class (Lee et al. 2018)."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.neighbours import squared_distances

# This share of the mean variance is added to the covariance. The larger share is used when there
# are too few images to estimate it well.
RIDGE, FEW_IMAGES_RIDGE = 1e-9, 0.1


class Mahalanobis(Signal):
    """The squared distance to the nearest class mean, with one covariance for all classes."""

    kind = "mahalanobis"
    names = ("mahalanobis",)
    fitted = ("whitener", "means")
    memorises = True
    whitener: Tensor
    means: Tensor

    def fit(self, fitting: FittingSet) -> None:
        logits = torch.cat([trace.logits for _, trace in fitting.traces(())]).double()
        _, classes, sizes = logits.argmax(1).unique(return_inverse=True, return_counts=True)
        means = logits.new_zeros(len(sizes), logits.shape[1]).index_add_(0, classes, logits)
        means /= sizes[:, None]
        residuals = logits - means[classes]
        variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(logits))
        enough = len(logits) - len(sizes) >= 2 * logits.shape[1]
        ridge = (RIDGE if enough else FEW_IMAGES_RIDGE) * logits.var(0).mean()
        self.whitener = directions / (variances.relu() + ridge).sqrt()
        self.means = means @ self.whitener

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        distances = squared_distances(trace.logits.double() @ self.whitener, self.means)
        return distances.amin(1, keepdim=True)
