"""Local reachability density of hidden units, with feature bagging."""

from typing import Any

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import Neighbourhood
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.neighbours import k_distances, mean_reachability


def draw_bags(features: int, bags: int, generator: torch.Generator) -> Tensor:
    """Draw a mask for each bag that keeps from half to all but one of the features.

    This is feature bagging (Lazarevic and Kumar 2005). A single bag keeps all the features.
    """
    if bags == 1 or features == 1:
        return torch.ones(1, features, dtype=torch.bool)
    sizes = torch.randint(features // 2, features, (bags, 1), generator=generator)
    return torch.rand(bags, features, generator=generator).argsort(1) < sizes


class Reachability(Neighbourhood):
    """1 / LRD among clean references, averaged over bags of units: H0 in Stenhuis et al. (2025)."""

    kind = "lrd"
    names = ("lrd",)
    tolerates_rounding = True
    fitted = (*Neighbourhood.fitted, "masks", "k_distances")
    masks: Tensor
    k_distances: Tensor

    def __init__(self, neighbours: int = 8, bags: int = 10, **units: Any) -> None:
        super().__init__(neighbours, **units)
        self.bags = bags

    def fit(self, fitting: FittingSet) -> None:
        super().fit(fitting)
        masks = draw_bags(self.references.shape[1], self.bags, fitting.generator)
        self.masks = masks.to(self.references.device)
        self.k_distances = torch.stack(
            [k_distances(self.references[:, mask], self.neighbours) for mask in self.masks]
        )

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        units = self.standardised(images, trace)
        bagged = [
            self.in_bag(bag, units * mask, self.references * mask)
            for bag, mask in enumerate(self.masks)
        ]
        return torch.stack(bagged, 1).mean(1, keepdim=True)

    def in_bag(self, bag: int, units: Tensor, references: Tensor) -> Tensor:
        return mean_reachability(units, references, self.k_distances[bag], self.neighbours)
