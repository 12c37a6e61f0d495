"""The clean images that signals learn from, and their FGSM versions."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, singledispatch

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.task import Task
from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import EXACT, Classifier, Execution, Trace
from meetsafe.ops.squeezers import LEVELS

# The paper's l2 radius of 5: in pixels for grey images, after normalising (std 1/4) for colour.
GREY_RADIUS, COLOUR_RADIUS = 5.0, 1.25
# At most 1,024 CIFAR images or 128 photos are kept in memory as clean and attacked pairs.
MAX_PAIRS, MAX_PAIR_VALUES = 1024, 20_000_000
LINE_ART_SAMPLE, LINE_ART_SHARE = 64, 0.8


# A classifier that several detectors share registers a version that remembers its results.
@singledispatch
def fgsm_copies(classifier: Classifier, clean: Tensor) -> Tensor:
    """Attack the model's own labels with FGSM, as Stenhuis et al. (2025) do in equation 7."""
    radius = GREY_RADIUS if classifier.geometry.channels == 1 else COLOUR_RADIUS
    eps = min(0.3, max(1 / LEVELS, radius / math.sqrt(clean[0].numel())))
    clean, budget = clean.to(classifier.device), Budget("linf", eps).on_grid()
    goal = Goal(classifier.trace(clean).label)
    return Fgsm().search(Task(Unguarded(classifier), clean, goal, budget, torch.Generator()))


@dataclass(frozen=True)
class FittingSet:
    """What a signal's `fit` may learn from.

    Attributes:
        classifier: The model, run exactly.
        images: The clean images. Iterating gives batches of floats in [0, 1].
        generator: The source of any random choice.
        fast: A quicker way to run the classifier, for choices that rounding does not affect.
        attack: Makes the attacked half of `pairs`.
    """

    classifier: Classifier
    images: ImageSet
    generator: torch.Generator
    fast: Execution = EXACT
    attack: Callable[[Classifier, Tensor], Tensor] = fgsm_copies

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Batches of clean images and their FGSM versions, made when first asked for."""
        count = min(MAX_PAIRS, max(2, MAX_PAIR_VALUES // math.prod(self.images.geometry.shape)))
        batches = self.images[:count].tracked("Attacking with FGSM")
        return [(clean, self.attack(self.classifier, clean).cpu()) for clean in batches]

    @cached_property
    def is_line_art(self) -> bool:
        """Whether the images are grey and nearly all black or white, as MNIST's are."""
        if self.classifier.geometry.channels > 1:
            return False
        extreme = [(batch - 0.5).abs().flatten() > 0.4 for batch in self.images[:LINE_ART_SAMPLE]]
        return float(torch.cat(extreme).float().mean()) > LINE_ART_SHARE

    def traces(self, layers: Collection[str]) -> Iterator[tuple[Tensor, Trace]]:
        """Run the model on the clean images.

        Args:
            layers: The names of the layers to keep in each trace.

        Returns:
            Each batch of images, on the model's device, with its trace.
        """
        for batch in self.images.tracked("Reading features"):
            images = batch.to(self.classifier.device)
            yield images, self.classifier.trace(images, layers)

    def paired(self, measure: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Measure the clean and the attacked images of `pairs`.

        Args:
            measure: A function from a batch of images to one row for each image.

        Returns:
            The rows of the clean images, and those of their attacked versions.
        """
        device = self.classifier.device
        clean, attacked = (
            torch.cat([measure(pair[side].to(device)) for pair in self.pairs]) for side in (0, 1)
        )
        return clean, attacked
