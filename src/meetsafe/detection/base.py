"""Signals plus a head."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.task import Task
from meetsafe.data.images import ImageSet
from meetsafe.detection.heads.base import Head
from meetsafe.detection.heads.shared_alarms import SharedAlarms
from meetsafe.detection.signals.base import Lesson, Signal
from meetsafe.detection.signals.sentinel import Sentinel
from meetsafe.models.classifier import NOT_FINITE, Classifier, Trace
from meetsafe.ops.squeezers import LEVELS, reduce_bits

# The paper's l2 radius of 5: in pixels for grey images, after normalising (std 1/4) for colour.
GREY_RADIUS, COLOUR_RADIUS = 5.0, 1.25
# Caps on what is learned from; every further image sharpens the calibration instead.
MAX_HEAD_IMAGES, MAX_MEMORISED_IMAGES = 2000, 4000
MEMORISED_SHARE = 2 / 3
MIN_IMAGES = 20
ORDINARY_NOISE, NOISY_IMAGES = 1 / LEVELS, 64


def fgsm_copies(classifier: Classifier, clean: Tensor) -> Tensor:
    """The paper's FGSM (eq. 7), at least one grey level strong, against the model's own labels."""
    radius = GREY_RADIUS if classifier.geometry.channels == 1 else COLOUR_RADIUS
    eps = min(0.3, max(1 / LEVELS, radius / math.sqrt(clean[0].numel())))
    clean, budget = clean.to(classifier.device), Budget("linf", eps).on_grid()
    labels = classifier.trace(clean).label
    task = Task(Unguarded(classifier), clean, labels, None, budget, torch.Generator())
    return Fgsm().search(task)


class Detector(nn.Module):
    """Measures each signal on one shared pass, and scores the values with the head."""

    def __init__(self, signals: Sequence[Signal], head: Head) -> None:
        super().__init__()
        self.signals, self.head = nn.ModuleList(signals), head
        self._signals = tuple(signals)
        self.names = [name for signal in signals for name in signal.names]
        self._memorises = any(signal.memorises for signal in signals)

    @property
    def layers(self) -> set[str]:
        return {layer for signal in self._signals for layer in signal.layers}

    @property
    def keyed(self) -> bool:
        return any(signal.keyed for signal in self._signals)

    @property
    def tolerates_rounding(self) -> bool:
        return all(signal.tolerates_rounding for signal in self._signals)

    @property
    def sentinel(self) -> Sentinel | None:
        return last if isinstance(last := self._signals[-1], Sentinel) else None

    def with_sentinel(self, smoothing: float, rate: float) -> Self:
        return type(self)([*self._signals, Sentinel(smoothing)], SharedAlarms(self.head, rate))

    def redrawn(self) -> Self:
        return type(self)([signal.redrawn() for signal in self._signals], self.head)

    @property
    def image_range(self) -> tuple[int, int]:
        """The fewest images that it can be fitted on, and the most that it has use for."""
        if self._memorises:
            return 2 * MIN_IMAGES, MAX_MEMORISED_IMAGES + MAX_HEAD_IMAGES
        return MIN_IMAGES, MAX_HEAD_IMAGES

    @torch.no_grad()
    def fit_signals(self, classifier: Classifier, images: ImageSet) -> ImageSet:
        """Returns the images that are left for the head."""
        for_signals = for_head = images
        if self._memorises:
            split = round(len(images) * MEMORISED_SHARE)
            for_signals, for_head = images[:split], images[split:]
        generator = torch.Generator().manual_seed(classifier.seed)
        lesson = Lesson(classifier, for_signals, partial(fgsm_copies, classifier), generator)
        for signal in self._signals:
            signal.fit(lesson)
        return for_head

    @torch.no_grad()
    def fit_head(self, classifier: Classifier, images: ImageSet, rate: float) -> None:
        clean = self.measure_all(classifier, images, "Fitting the score")
        attacked = [clean[:0]]
        for batch in self._changed(classifier.original, images):
            _, values = self.read(batch, classifier)
            attacked.append(values[values.isfinite().all(1)])
        self.head.aim_at(rate)
        self.head.fit(clean, torch.cat(attacked), classifier.seed)

    def _changed(self, classifier: Classifier, images: ImageSet) -> Iterator[Tensor]:
        """The second kind of images that the head learns from, if it has one."""
        if self.head.supervised:
            yield from (fgsm_copies(classifier, b) for b in images.tracked("Attacking with FGSM"))
        elif self.head.tolerant:
            generator = torch.Generator().manual_seed(classifier.seed)
            for batch in images[:NOISY_IMAGES]:
                noise = ORDINARY_NOISE * torch.randn(batch.shape, generator=generator)
                yield reduce_bits((batch.cpu() + noise).clamp(0, 1)).to(classifier.device)

    @property
    def widths(self) -> list[int]:
        """How many columns each name has."""
        return [s.width // len(s.names) for s in self._signals for _ in s.names]

    def named(self, values: Tensor) -> dict[str, Tensor]:
        blocks = values.split(self.widths, 1)
        return {name: block.squeeze(1) for name, block in zip(self.names, blocks, strict=True)}

    def blame(self, values: Tensor) -> Tensor:
        """The index of each image's most unusual name."""
        return torch.repeat_interleave(torch.tensor(self.widths))[self.head.blame(values).cpu()]

    def read(self, images: Tensor, classifier: Classifier) -> tuple[Trace, Tensor]:
        """The model's pass, and the values."""
        trace = self._trace(images, classifier)
        return trace, self.measure(images, trace, classifier)

    def _trace(self, images: Tensor, classifier: Classifier) -> Trace:
        """A few images share one pass with their views, since each call has a fixed cost."""
        if not classifier.shares_passes or 2 * (count := len(images)) > classifier.batch_size:
            return classifier.trace(images, self.layers)
        views = {signal: signal.views(images) for signal in self._signals}
        views = {s: own for s, own in views.items() if own and own[0].shape == images.shape}
        joint = classifier.trace(torch.cat([images, *chain(*views.values())]), self.layers)
        logits = iter(joint.logits.split(count))
        return Trace(
            next(logits),
            joint.label[:count],
            {name: features[:count] for name, features in joint.features.items()},
            {signal: [next(logits) for _ in own] for signal, own in views.items()},
        )

    def measure(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        """Float64 values, side by side. A row is NaN if its logits are not finite."""
        values = torch.cat([s(images, trace, classifier).double() for s in self._signals], 1)
        return values.where(trace.logits.isfinite().all(1, keepdim=True), torch.nan)

    @torch.no_grad()
    def measure_all(self, classifier: Classifier, images: ImageSet, description: str) -> Tensor:
        """The values of clean images, which must all be finite."""
        values = torch.empty(len(images), sum(self.widths), dtype=torch.float64)
        done = 0
        for batch in images.tracked(description):
            values[done : done + len(batch)] = self.read(batch.to(classifier.device), classifier)[1]
            done += len(batch)
        for row in images.rows[~values.isfinite().all(1).numpy()]:
            raise ValueError(f"{images.name(row)}: {NOT_FINITE}")
        return values.to(classifier.device)

    def describe(self) -> dict[str, Any]:
        return {"signals": [s.describe() for s in self._signals], "head": self.head.describe()}

    @classmethod
    def rebuild(cls, description: Mapping[str, Any]) -> Self:
        signals = [Signal.rebuild(signal) for signal in description["signals"]]
        return cls(signals, Head.rebuild(description["head"]))
