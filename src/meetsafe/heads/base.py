"""What every head is."""

from typing import ClassVar

from torch import Tensor

from meetsafe.storage import Part


class Head(Part):
    """Scores float64 signal values, shaped (N, signals).

    `forward` gives one or more columns, and the score is their maximum: an attack must push down
    each of them. With fewer than `refit_images` new images, recalibration leaves the head as it is.
    """

    refit_images: ClassVar[int]

    def fit(self, values: Tensor, seed: int) -> None:
        raise NotImplementedError

    def forward(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def blame(self, values: Tensor) -> Tensor:
        """The column of each image's most unusual signal."""
        raise NotImplementedError
