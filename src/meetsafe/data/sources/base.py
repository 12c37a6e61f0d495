"""What every source of images offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from meetsafe.data.arrays import Array
from meetsafe.data.decode import Encoded, decoded, decoded_frames
from meetsafe.data.depth import DeepImage


class Source(ABC):
    """Rows of images. Reading a row raises ValueError if it cannot be read."""

    # Whether the rows are files. An unreadable file is left out of a data set with a warning.
    holds_files = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image(self, row: int) -> Encoded | Tensor | DeepImage:
        """Return one image as the source holds it: not yet decoded, or as (C, H, W)."""

    def pixels(self, row: int) -> Tensor | DeepImage:
        """Return a still image as (C, H, W) at its own size: uint8, float, or deeper integers."""
        image = self.image(row)
        return image if isinstance(image, Tensor | DeepImage) else decoded(image)

    def frames(self, row: int) -> Iterator[Tensor | DeepImage]:
        """Yield every frame of an image, each as `pixels` would return it."""
        image = self.image(row)
        yield from [image] if isinstance(image, Tensor | DeepImage) else decoded_frames(image)

    def name(self, row: int) -> str | None:
        return None

    def encoded_size(self, row: int) -> int:
        """Return the size of the image's file in bytes, or 0. Large files are read in threads."""
        return 0

    def labels(self) -> Sequence[Any] | Array | None:
        """Return the labels that came with the images, if any."""
        return None

    def class_names(self) -> Sequence[str] | None:
        """Return the name of each number in `labels`, if the data set records them."""
        return None
