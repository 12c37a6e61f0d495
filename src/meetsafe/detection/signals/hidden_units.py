"""Choosing the hidden units that respond most to an attack (Stenhuis et al. 2025, eq. 4 and 5)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Trace
from meetsafe.ops.utility import best_units, layer_utility

Layers = str | int | Sequence[str | int]


def layer_names(layers: Layers) -> list[str]:
    """Return one layer's name or several as a list. A Sequential's layers are named by number."""
    return [str(name) for name in ([layers] if isinstance(layers, str | int | float) else layers)]


def layer_utilities(fitting: FittingSet, layers: Sequence[str]) -> dict[str, float]:
    """Return each layer's utility (equation 5). Sums give the same ratio as means would."""
    sums = [dict.fromkeys(layers, torch.zeros(())) for _ in range(2)]
    for pair in fitting.pairs:
        for totals, images in zip(sums, pair, strict=True):
            for name, output in fitting.classifier.trace(images, layers).features.items():
                totals[name] = totals[name] + output.sum(0).double()
    return {name: layer_utility(sums[0][name], sums[1][name]) for name in layers}


class OneLayer(Signal):
    """A signal that reads one layer.

    If `layer` names several, the one that FGSM moves most is chosen. If it names none, the choice
    is among the model's blocks.
    """

    settings: ClassVar[tuple[str, ...]] = ("layer",)
    learned: ClassVar[tuple[str, ...]] = ("chosen_layer",)

    def __init__(self, layer: Layers = ()) -> None:
        super().__init__()
        self.layer, self.chosen_layer = layer_names(layer), ""

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.chosen_layer,)

    def choose_layer(self, fitting: FittingSet) -> None:
        candidates = self.layer or fitting.classifier.description.blocks
        if len(candidates) > 1:
            candidates = sorted(candidates, key=layer_utilities(fitting, candidates).__getitem__)
        self.chosen_layer = candidates[-1]


class HiddenUnits(OneLayer):
    """A signal that reads the `units` units that FGSM moves most, out of a random `pool`.

    A unit is one activation, or with `pooled` one channel's mean over all positions.
    """

    settings: ClassVar[tuple[str, ...]] = ("layer", "pooled")
    fitted: ClassVar[tuple[str, ...]] = ("chosen", "centre", "spread")
    memorises = True
    chosen: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(
        self, layer: Layers = (), units: int = 10, pool: int = 500, pooled: bool = False
    ) -> None:
        super().__init__(layer)
        self.units, self.pool, self.pooled = units, pool, pooled

    def choose_units(self, fitting: FittingSet) -> tuple[Tensor, Tensor]:
        """Choose the units, and return their standardised values and the predicted classes."""
        classifier = fitting.classifier
        self.choose_layer(fitting)

        def measure(images: Tensor) -> Tensor:
            return self.all_units(images, classifier.trace(images, self.layers))

        drawn = torch.randperm(measure(classifier.probe()).shape[1], generator=fitting.generator)
        pool = drawn[: self.pool].to(classifier.device)
        self.chosen = pool[best_units(*fitting.paired(lambda x: measure(x)[:, pool]), self.units)]
        if len(self.chosen) == 0:
            raise ValueError(
                f"layer {self.chosen_layer!r} is constant on these images; name another"
            )
        parts = [
            (self.all_units(images, trace)[:, self.chosen], trace.label)
            for images, trace in fitting.traces(self.layers)
        ]
        clean, labels = (torch.cat(column) for column in zip(*parts, strict=True))
        self.spread, self.centre = torch.std_mean(clean.double(), 0)
        return (clean - self.centre) / self.spread, labels

    def standardised(self, images: Tensor, trace: Trace) -> Tensor:
        return (self.all_units(images, trace)[:, self.chosen] - self.centre) / self.spread

    def all_units(self, images: Tensor, trace: Trace) -> Tensor:
        features = trace.features[self.chosen_layer]
        return features.mean(2) if self.pooled else features.flatten(1)


class Neighbourhood(HiddenUnits):
    """A signal on the `neighbours` nearest clean references."""

    settings = (*HiddenUnits.settings, "neighbours")
    fitted = (*HiddenUnits.fitted, "references")
    references: Tensor

    def __init__(self, neighbours: int = 8, **units: Any) -> None:
        super().__init__(**units)
        self.neighbours = neighbours

    def fit(self, fitting: FittingSet) -> None:
        if len(fitting.images) <= self.neighbours:
            raise ValueError(f"{self.neighbours} neighbours need more clean images; add some")
        self.references, _ = self.choose_units(fitting)
