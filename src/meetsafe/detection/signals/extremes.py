"""Extremal statistics of a layer's principal components (EXM; Li and Li 2017)."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import OneLayer
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.principal import principal_directions

MAX_COMPONENTS, MAX_POSITIONS = 256, 64
# Components under this share of the largest variance are mostly rounding error.
SMALLEST_VARIANCE = 1e-6


class Extremes(OneLayer):
    """Gives the minimum and maximum over positions of each whitened principal component."""

    kind = "extremes"
    names = ("extremes",)
    fitted = ("centre", "whitener")
    centre: Tensor
    whitener: Tensor

    @property
    def width(self) -> int:
        return 2 * len(self.whitener)

    def fit(self, fitting: FittingSet) -> None:
        self.choose_layer(fitting)
        maps = (trace.features[self.chosen_layer] for _, trace in fitting.traces(self.layers))
        found = principal_directions(
            # An odd stride samples every column of a feature map whose width is even.
            each[..., :: each.shape[2] // MAX_POSITIONS | 1].mT.flatten(0, 1)
            for each in maps
        )
        if len(found.variances) == 0:
            raise ValueError(
                f"layer {self.chosen_layer!r} is constant on these images; name another"
            )
        kept = found.variances > SMALLEST_VARIANCE * found.variances[-1]
        self.centre, self.whitener = found.mean, found.whitener[kept][-MAX_COMPONENTS:]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        coefficients = self.whitener @ (trace.features[self.chosen_layer] - self.centre[:, None])
        return torch.cat([coefficients.amin(2), coefficients.amax(2)], 1)
