"""What an attack searches on: a bare classifier, or a guard around one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from meetsafe.classifier import Classifier

ChooseClass = Callable[[Tensor], Tensor]


class Response(NamedTuple):
    """Logits, and a column for each way of being flagged: an image passes when none is above 0."""

    logits: Tensor
    alarms: Tensor


class Objective(Protocol):
    @property
    def classifier(self) -> Classifier: ...

    def respond(self, images: Tensor, choose: ChooseClass) -> Response:
        """A differentiable answer, with alarms as if the class `choose(logits)` were predicted."""

    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The exact label of each image, and whether it is rejected."""


@dataclass(frozen=True)
class Unguarded:
    """A classifier that rejects nothing but what it has no finite answer for."""

    classifier: Classifier

    def respond(self, images: Tensor, choose: ChooseClass) -> Response:
        return Response(self.classifier(images), images.new_zeros(len(images), 0))

    @torch.no_grad()
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        trace = self.classifier.trace(images)
        return trace.label, ~trace.logits.isfinite().all(1)
