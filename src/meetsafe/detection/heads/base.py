"""What every head is."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.support.storage import Part


class Head(Part):
    """Scores float64 signal values, shaped (N, columns).

    `forward` gives one or more columns, and the score is their maximum: an attack must push down
    each of them. With fewer than `refit_images` new images, recalibration leaves the head as it is.
    """

    refit_images = 250
    supervised = False
    tolerant = False
    # How its columns divide what a sentinel leaves of the alarm rate; by default, equally.
    portions: Sequence[float] = ()

    def aim_at(self, rate: float) -> None:
        """Learn of the alarm rate that the next `fit` is for. Most heads serve any rate."""

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        """`attacked` has the values of FGSM images if `supervised`, of clean ones with faint noise
        if `tolerant`, and else none."""
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def blame(self, values: Tensor) -> Tensor:
        """Each image's most unusual column."""
        raise NotImplementedError


class StandardisingHead(Head):
    """A head that works on values in clean standard deviations."""

    fitted: ClassVar[tuple[str, ...]] = ("centre", "spread")
    centre: Tensor
    spread: Tensor

    def fit(self, values: Tensor, attacked: Tensor, seed: int) -> None:
        spread, self.centre = torch.std_mean(values, 0)
        self.spread = torch.where(spread > 0, spread, 1.0)
        is_attacked = torch.arange(len(values) + len(attacked)) >= len(values)
        self.learn(self.standardised(torch.cat([values, attacked])), is_attacked, seed)

    def learn(self, points: Tensor, is_attacked: Tensor, seed: int) -> None:
        raise NotImplementedError

    def blame(self, values: Tensor) -> Tensor:
        return self.standardised(values).abs().argmax(1)

    def standardised(self, values: Tensor) -> Tensor:
        return (values - self.centre) / self.spread
