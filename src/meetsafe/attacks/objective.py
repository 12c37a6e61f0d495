"""What an attack searches on: a bare classifier, a guard, or one of its sentinels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from meetsafe.models.classifier import Classifier, Execution

ChooseClass = Callable[[Tensor], Tensor]


class Response(NamedTuple):
    """An objective's differentiable answer.

    Attributes:
        logits: The classifier's logits.
        alarms: A column for each way of being flagged. An image passes if none is above 0.
        robust_alarms: Those of the columns that come from robust sentinels, if there are any.
    """

    logits: Tensor
    alarms: Tensor
    robust_alarms: Tensor | None = None


class Objective(ABC):
    """Something that gives each image a label and may flag it.

    Attributes:
        classifier: The model that gives the labels.
        threshold: The score at which the alarms are 0, or None if there are no alarms.
        robust_part: The objective of all its robust sentinels, which a success must get past.
        harmless: If it is not empty, only images that get one of these classes can be flagged.
        layers: The layers of the model that it reads.
        keyed: Whether its answers depend on random numbers that a seed or a key decides.
        passes: How many network passes it makes for each image.
    """

    classifier: Classifier
    threshold: float | None = None
    robust_part: "Objective | None" = None
    harmless: tuple[int, ...] = ()
    layers: Collection[str] = ()
    keyed = False
    passes = 1

    @abstractmethod
    def respond(self, images: Tensor, choose: ChooseClass, execution: Execution) -> Response:
        """Return the logits, and the alarms that would sound for the class `choose(logits)`."""

    @abstractmethod
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exact label of each image, and whether it is flagged."""

    def class_scores(self, images: Tensor, execution: Execution) -> Tensor:
        """Return a score for each image and class, by which an attack ranks its targets."""
        return self.classifier.run_with(execution)(images)


class Unguarded(Objective):
    """A bare classifier. It flags only the images for which it has no finite answer."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier, self.keyed = classifier, classifier.description.is_random

    def respond(self, images: Tensor, choose: ChooseClass, execution: Execution) -> Response:
        return Response(self.class_scores(images, execution), images.new_zeros(len(images), 0))

    @torch.no_grad()
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        trace = self.classifier.trace(images)
        return trace.label, ~trace.logits.isfinite().all(1)
