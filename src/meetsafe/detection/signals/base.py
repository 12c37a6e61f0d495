"""What every signal is."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.support.storage import Part

# Pixel values kept in memory as clean and attacked pairs: 1,024 CIFAR images, or 128 photos.
MAX_PAIRS, MAX_PAIR_VALUES = 1024, 20_000_000
LINE_ART_SAMPLE, LINE_ART_SHARE = 64, 0.8


@dataclass(frozen=True)
class Lesson:
    """What a signal may learn from. `attack` gives a batch's FGSM versions."""

    classifier: Classifier
    images: ImageSet
    attack: Callable[[Tensor], Tensor]
    generator: torch.Generator

    @cached_property
    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Batches of clean images and their attacked versions, made when first asked for."""
        count = min(MAX_PAIRS, max(2, MAX_PAIR_VALUES // self.classifier.probe()[0].numel()))
        batches = self.images[:count].tracked("Attacking with FGSM")
        return [(clean, self.attack(clean).cpu()) for clean in batches]

    @cached_property
    def is_line_art(self) -> bool:
        """Whether the images are grey and nearly all black or white, as MNIST's are."""
        if self.classifier.geometry.channels > 1:
            return False
        extreme = [(batch - 0.5).abs().flatten() > 0.4 for batch in self.images[:LINE_ART_SAMPLE]]
        return float(torch.cat(extreme).float().mean()) > LINE_ART_SHARE

    def traces(self, layers: Collection[str]) -> Iterator[tuple[Tensor, Trace]]:
        """Each batch of clean images, on the model's device, with its trace."""
        for batch in self.images.tracked("Reading features"):
            images = batch.to(self.classifier.device)
            yield images, self.classifier.trace(images, layers)

    def paired(self, measure: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """A measurement of every clean image in the pairs, and of every attacked one."""
        device = self.classifier.device
        clean, attacked = (
            torch.cat([measure(pair[side].to(device)) for pair in self.pairs]) for side in (0, 1)
        )
        return clean, attacked


class Signal(Part):
    """Gives `width` columns, differentiably: one for each of its `names`, or all for one name.

    `memorises` says that the images it was fitted on get unusual values, so that a head must be
    fitted on others. `tolerates_rounding` says that it may be measured on a faster copy of the
    model, even in bfloat16.
    """

    names: ClassVar[tuple[str, ...]]
    memorises: ClassVar[bool] = False
    tolerates_rounding: ClassVar[bool] = False

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers that it needs in the trace."""
        return ()

    @property
    def keyed(self) -> bool:
        """Whether its values depend on draws that a secret decides."""
        return False

    def redrawn(self) -> Self:
        """The signal as an attacker without its secret runs it: with new draws each call."""
        return self

    def fit(self, lesson: Lesson) -> None:
        """Learn from clean images. Gradients are off."""

    def views(self, images: Tensor) -> Sequence[Tensor]:
        """The changed copies of the images whose logits it needs."""
        return ()

    def view_logits(self, images: Tensor, trace: Trace, classifier: Classifier) -> Sequence[Tensor]:
        return trace.views.get(self) or [classifier.quick_logits(v) for v in self.views(images)]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        raise NotImplementedError
