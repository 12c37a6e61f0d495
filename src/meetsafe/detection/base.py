"""A detector: some signals, and a head that scores their values."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from meetsafe.data.images import ImageSet
from meetsafe.detection.fitting_set import FittingSet, fgsm_copies
from meetsafe.detection.heads.base import Head, Samples
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import EXACT, Classifier, Trace
from meetsafe.ops.squeezers import LEVELS, reduce_bits

# At most this many images are learned from. Any others make the calibration more precise.
MAX_HEAD_IMAGES, MAX_MEMORISED_IMAGES = 2000, 4000
MEMORISED_SHARE = 2 / 3
MIN_IMAGES = 20
CAMERA_NOISE, NOISY_IMAGES = 1 / LEVELS, 64


class Detector(nn.Module):
    """Measures each signal on one shared pass of the model, and scores the values with a head.

    Args:
        signals: What to measure.
        head: What turns the measurements into alarms.
    """

    def __init__(self, signals: Sequence[Signal], head: Head) -> None:
        super().__init__()
        self.signals, self.head = nn.ModuleList(signals), head
        self._signals = tuple(signals)

    @property
    def names(self) -> list[str]:
        """The name of each column of values. A wide signal repeats its name."""
        return [n for s in self._signals for n in s.names for _ in range(s.width // len(s.names))]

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
    def memorises(self) -> bool:
        return any(signal.memorises for signal in self._signals)

    @property
    def image_range(self) -> tuple[int, int]:
        """The fewest images that it can be fitted on, and the most that it has use for."""
        if self.memorises:
            return 2 * MIN_IMAGES, MAX_MEMORISED_IMAGES + MAX_HEAD_IMAGES
        return MIN_IMAGES, MAX_HEAD_IMAGES

    def fit_signals(self, fitting: FittingSet) -> ImageSet:
        """Fit each signal.

        Args:
            fitting: The classifier and the clean images.

        Returns:
            The images to fit the head on. If a signal memorises, they are a held-out part.
        """
        for_head = images = fitting.images
        if self.memorises:
            split = round(len(images) * MEMORISED_SHARE)
            fitting, for_head = replace(fitting, images=images[:split]), images[split:]
        for signal in self._signals:
            signal.fit(fitting)
        return for_head

    def fit_head(self, classifier: Classifier, images: ImageSet, clean: Tensor) -> None:
        """Fit the head.

        Args:
            classifier: The model.
            images: The clean images that `fit_signals` returned.
            clean: Their signal values, shaped (N, columns).
        """

        def measured(batches: Iterable[Tensor]) -> Tensor:
            on_device = (batch.to(classifier.device) for batch in batches)
            parts = [self(batch, self.trace(batch, classifier), classifier) for batch in on_device]
            return torch.cat([part[part.isfinite().all(1)] for part in parts])

        def attacked() -> Tensor:
            exact, batches = classifier.run_with(EXACT), images.tracked("Attacking with FGSM")
            return measured(fgsm_copies(exact, batch) for batch in batches)

        def noisy() -> Tensor:
            generator = torch.Generator().manual_seed(classifier.seed)
            return measured(_with_noise(batch, generator) for batch in images[:NOISY_IMAGES])

        self.head.fit(Samples(self.names, clean, attacked, noisy, classifier.seed))

    def trace(self, images: Tensor, classifier: Classifier) -> Trace:
        """Run the model. Small batches share one pass with their views, which saves calls.

        Args:
            images: Floats in [0, 1], shaped (N, C, H, W).
            classifier: The model.

        Returns:
            The trace, with every layer that the signals need.
        """
        is_judging = classifier.copy is not None and classifier.execution.inference_only
        if not is_judging or 2 * (count := len(images)) > classifier.batch_size:
            return classifier.trace(images, self.layers)
        views = {signal: signal.views(images) for signal in self._signals}
        shared = {s: own for s, own in views.items() if own and own[0].shape == images.shape}
        joint = classifier.trace(torch.cat([images, *chain(*shared.values())]), self.layers)
        logits = iter(joint.logits.split(count))
        return Trace(
            next(logits),
            joint.label[:count],
            {name: features[:count] for name, features in joint.features.items()},
            {s: [next(logits) if s in shared else classifier(v) for v in views[s]] for s in views},
        )

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        """Measure every signal.

        Args:
            images: Floats in [0, 1], shaped (N, C, H, W).
            trace: The model's pass over these images.
            classifier: The model, for any further pass.

        Returns:
            Float64 values shaped (N, columns). A row is NaN if its logits are not finite.
        """
        signals = [s.redrawn() if classifier.execution.fresh_draws else s for s in self._signals]
        values = torch.cat([signal(images, trace, classifier).double() for signal in signals], 1)
        return values.where(trace.logits.isfinite().all(1, keepdim=True), torch.nan)

    def describe(self) -> dict[str, Any]:
        signals = [signal.describe() for signal in self._signals]
        return {"signals": signals, "head": self.head.describe()}

    @classmethod
    def rebuild(cls, description: Mapping[str, Any]) -> Self:
        signals = [Signal.rebuild(signal) for signal in description["signals"]]
        return cls(signals, Head.rebuild(description["head"]))


def _with_noise(images: Tensor, generator: torch.Generator) -> Tensor:
    noise = CAMERA_NOISE * torch.randn(images.shape, generator=generator)
    return reduce_bits((images.cpu() + noise).clamp(0, 1))
