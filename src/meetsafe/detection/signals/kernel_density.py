"""Kernel density of hidden units within the predicted class (Feinman et al. 2017)."""

import math

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import HiddenUnits
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.neighbours import squared_distances

BANDWIDTHS = [2 ** (half / 2) for half in range(-8, 7)]
HELD_OUT_SHARE = 0.2


def log_density(distances: Tensor, same_class: Tensor, bandwidth: float | Tensor) -> Tensor:
    """Return the log of the mean kernel over each row's class, or over all if that is empty."""
    counted = same_class | ~same_class.any(1, keepdim=True)
    kernels = (-distances / bandwidth**2).masked_fill(~counted, -torch.inf)
    return kernels.logsumexp(1) - counted.sum(1).double().log()


class KernelDensity(HiddenUnits):
    """The negative log-density, with the bandwidth that makes held-out images most likely."""

    kind = "kernel-density"
    names = ("sparsity",)
    fitted = (*HiddenUnits.fitted, "references", "classes", "bandwidth")
    references: Tensor
    classes: Tensor
    bandwidth: Tensor

    def fit(self, fitting: FittingSet) -> None:
        self.references, self.classes = points, classes = self.choose_units(fitting)
        split = math.ceil(HELD_OUT_SHARE * len(points))
        distances = squared_distances(points[:split], points[split:])
        same_class = classes[:split, None] == classes[split:]

        def likelihood(bandwidth: float) -> float:
            volume = points.shape[1] * math.log(bandwidth)
            return float(log_density(distances, same_class, bandwidth).mean()) - volume

        self.bandwidth = points.new_tensor(max(BANDWIDTHS, key=likelihood))

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        distances = squared_distances(self.standardised(images, trace), self.references)
        same_class = trace.label[:, None] == self.classes
        return -log_density(distances, same_class, self.bandwidth)[:, None]
