"""Choosing the hidden units that respond most to an attack (Stenhuis et al. 2025, eq. 4 and 5)."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.classifier import Trace
from meetsafe.ops.utility import best_units, layer_utility
from meetsafe.signals.base import Lesson, Signal


def layer_utilities(lesson: Lesson, layers: Sequence[str]) -> dict[str, float]:
    """Equation 5 for each layer. Its ratio is the same for sums as for means."""
    sums = [dict.fromkeys(layers, torch.zeros(())) for _ in range(2)]
    for pair in lesson.pairs:
        for totals, images in zip(sums, pair, strict=True):
            for name, output in lesson.classifier.trace(images, layers).features.items():
                totals[name] = totals[name] + output.sum(0).double()
    return {name: layer_utility(sums[0][name], sums[1][name]) for name in layers}


class HiddenUnits(Signal):
    """A signal on the best `units` of a random `pool` from one layer, standardised.

    `layer` names the layer, or several to choose from; by default the choice is among the model's
    blocks. A unit is one activation, or with `pooled` one channel's mean over all positions.
    """

    settings: ClassVar[tuple[str, ...]] = ("layer", "pooled")
    fitted: ClassVar[tuple[str, ...]] = ("chosen", "centre", "spread")
    memorises = True
    chosen: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(
        self,
        layer: str | Sequence[str] = (),
        units: int = 10,
        pool: int = 500,
        pooled: bool = False,
    ) -> None:
        super().__init__()
        self.candidates = [layer] if isinstance(layer, str) else list(layer)
        self.layer = self.candidates[0] if self.candidates else ""
        self.units, self.pool, self.pooled = units, pool, pooled

    @property
    def layers(self) -> tuple[str, ...]:
        return (self.layer,)

    def choose_units(self, lesson: Lesson) -> Tensor:
        """Fit the choice, and return the standardised units of the lesson's images."""
        classifier = lesson.classifier
        candidates = self.candidates or classifier.blocks()
        if len(candidates) > 1:
            utilities = layer_utilities(lesson, candidates)
            candidates = sorted(candidates, key=utilities.__getitem__, reverse=True)
        self.layer = candidates[0]

        def measure(images: Tensor) -> Tensor:
            return self._all_units(classifier.trace(images, self.layers))[:, self.chosen]

        width = self._all_units(classifier.trace(classifier.probe(), self.layers)).shape[1]
        drawn = torch.randperm(width, generator=lesson.generator)[: self.pool]
        self.chosen = drawn.to(classifier.device)
        self.chosen = self.chosen[best_units(*lesson.paired(measure), self.units)]
        if len(self.chosen) == 0:
            raise ValueError(f"layer {self.layer!r} is constant on these images; name another")
        clean = torch.cat([measure(batch) for batch in lesson.images.tracked("Reading features")])
        self.spread, self.centre = torch.std_mean(clean.double(), 0)
        return (clean - self.centre) / self.spread

    def standardised(self, trace: Trace) -> Tensor:
        return (self._all_units(trace)[:, self.chosen] - self.centre) / self.spread

    def _all_units(self, trace: Trace) -> Tensor:
        features = trace.features[self.layer]
        return features.mean(2) if self.pooled else features.flatten(1)
