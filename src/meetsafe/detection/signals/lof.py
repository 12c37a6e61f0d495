"""The local outlier factor (Breunig et al. 2000) of hidden units, with feature bagging."""

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.lrd import Reachability
from meetsafe.ops.neighbours import outlier_factor, reference_densities


class OutlierFactor(Reachability):
    """The density of an image's neighbours, divided by its own."""

    kind = "lof"
    names = ("lof",)
    fitted = (*Reachability.fitted, "densities")
    densities: Tensor

    def fit(self, fitting: FittingSet) -> None:
        super().fit(fitting)
        self.densities = torch.stack(
            [
                reference_densities(self.references[:, mask], k_distance, self.neighbours)
                for mask, k_distance in zip(self.masks, self.k_distances, strict=True)
            ]
        )

    def in_bag(self, bag: int, units: Tensor, references: Tensor) -> Tensor:
        own = self.k_distances[bag], self.densities[bag]
        return outlier_factor(units, references, *own, self.neighbours)
