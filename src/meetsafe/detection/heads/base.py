"""The base classes of heads, which turn signal values into a score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.support.parts import Part


@dataclass(frozen=True)
class Samples:
    """Signal values that a head may learn from, each shaped (images, columns).

    Attributes:
        names: The name of each column.
        clean: The values of clean images.
        attacked: Measures FGSM versions of those images.
        noisy: Measures some of those images with one grey level of noise added.
        seed: The seed for any random choice.
    """

    names: Sequence[str]
    clean: Tensor
    attacked: Callable[[], Tensor]
    noisy: Callable[[], Tensor]
    seed: int = 0


class Head(Part):
    """Turns float64 signal values, shaped (N, columns), into one or more alarms for each image.

    The score is the largest alarm, so an attack must push down each of them.

    Attributes:
        refit_images: With fewer new images than this, recalibration leaves the head as it is.
        overfits: Whether the images that it was fitted on get lower scores than others do.
    """

    refit_images = 250
    overfits = True

    def fit(self, samples: Samples) -> None:
        """Learn from signal values, and store the result in the tensors named in `fitted`.

        Args:
            samples: The values of clean images, and functions that measure attacked and noisy ones.
        """
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        """Compute the alarms, differentiably.

        Args:
            values: Float64 signal values, shaped (N, columns).

        Returns:
            The alarms, shaped (N, alarms). Higher is more suspicious.
        """
        raise NotImplementedError

    def most_unusual(self, values: Tensor, alarm: Tensor) -> Tensor:
        """Find the signal that explains an alarm.

        Args:
            values: Signal values, shaped (N, columns).
            alarm: The index of one alarm for each image.

        Returns:
            For each image, the index of the column that does most to raise that alarm.
        """
        raise NotImplementedError

    def alarm_groups(self, names: Sequence[str]) -> list[list[str]]:
        """Say which signals each alarm is made of. By default, one alarm uses them all.

        Args:
            names: The name of each column.

        Returns:
            A list of names for each alarm, in the order in which `forward` gives the alarms.
        """
        return [list(dict.fromkeys(names))]


class StandardisingHead(Head):
    """A head that works on standardised values. A `supervised` one also learns from FGSM."""

    fitted: ClassVar[tuple[str, ...]] = ("centre", "spread")
    supervised = False
    centre: Tensor
    spread: Tensor

    def fit(self, samples: Samples) -> None:
        spread, self.centre = torch.std_mean(samples.clean, 0)
        self.spread = torch.where(spread > 0, spread, 1.0)
        values = samples.clean
        if self.supervised:
            values = torch.cat([values, samples.attacked()])
        is_attacked = torch.arange(len(values)) >= len(samples.clean)
        self.learn(self.standardised(values), is_attacked, samples.seed)

    def learn(self, points: Tensor, is_attacked: Tensor, seed: int) -> None:
        raise NotImplementedError

    def most_unusual(self, values: Tensor, alarm: Tensor) -> Tensor:
        return self.standardised(values).abs().argmax(1)

    def standardised(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.spread
