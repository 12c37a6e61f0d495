"""What an attack searches on: a bare classifier, or a guard around one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.tuned import tuned

ChooseClass = Callable[[Tensor], Tensor]


class Response(NamedTuple):
    """Logits, and a column for each way of being flagged: an image passes when none is above 0."""

    logits: Tensor
    alarms: Tensor


class Objective(Protocol):
    @property
    def classifier(self) -> Classifier: ...

    @property
    def threshold(self) -> float | None:
        """The score at which alarms are 0, or None if there are no alarms."""

    def respond(self, images: Tensor, choose: ChooseClass, classifier: Classifier) -> Response:
        """A differentiable answer from `classifier`, which is this objective's or a tuned copy.

        The alarms are those that would sound if the class `choose(logits)` were predicted.
        """

    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The exact label of each image, and whether it is rejected."""

    @property
    def layers(self) -> set[str]:
        """The layers that it taps."""

    @property
    def keyed(self) -> bool:
        """Whether its answers depend on draws, which a seed or a key decides."""

    def redrawn(self) -> "Objective":
        """The objective as an attacker without that key can run it: with new draws each call."""

    @property
    def bottleneck(self) -> "Backing | None":
        """A cheaper objective that every win also meets, and that stops most searches."""


@dataclass(frozen=True)
class Unguarded:
    """A classifier that rejects nothing but what it has no finite answer for."""

    classifier: Classifier
    threshold: None = None
    bottleneck: None = None
    layers: set[str] = field(default_factory=set)

    @property
    def keyed(self) -> bool:
        return self.classifier.is_random

    def redrawn(self) -> "Unguarded":
        return Unguarded(self.classifier.redrawn())

    def respond(self, images: Tensor, choose: ChooseClass, classifier: Classifier) -> Response:
        return Response(classifier(images), images.new_zeros(len(images), 0))

    @torch.no_grad()
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        trace = self.classifier.trace(images)
        return trace.label, ~trace.logits.isfinite().all(1)


@dataclass(frozen=True)
class Backing:
    """A sentinel alone, which accepts a class whose support is at least `threshold`.

    `supports` gives that for each image and class, from a classifier that carries the sentinel,
    in so many `passes`.
    """

    classifier: Classifier
    supports: Callable[[Tensor, Classifier], Tensor]
    threshold: float
    passes: int = 1
    layers: set[str] = field(default_factory=set)
    keyed: bool = False

    @property
    def bottleneck(self) -> "Backing":
        return self

    def redrawn(self) -> "Backing":
        return self

    def respond(self, images: Tensor, choose: ChooseClass, classifier: Classifier) -> Response:
        supports = self.supports(images, classifier)
        chosen = choose(supports.detach())[:, None]
        logits = torch.zeros_like(supports).scatter(1, chosen, 1.0)
        return Response(logits, self.threshold - supports.gather(1, chosen))

    @torch.no_grad()
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        best = self.supports(images, self.classifier).max(1)
        return best.indices, ~(best.values >= self.threshold)


class Copies:
    """Tuned copies of an objective's classifier, each made when a search first asks for it."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._made: dict[bool, Classifier] = {}

    def get(self, *, low_precision: bool) -> Classifier:
        if low_precision not in self._made:
            exact, layers = self._objective.classifier, self._objective.layers
            self._made[low_precision] = tuned(exact, layers, low_precision=low_precision)
        return self._made[low_precision]
