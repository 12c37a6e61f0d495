"""Batches of images at a model's shape."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.arrays import range_trouble
from meetsafe.data.geometry import Geometry, to_float
from meetsafe.data.sources import ArraySource, Source
from meetsafe.support.feedback import progress, short_list

Rows = NDArray[np.int64]

SHAPE_SAMPLE = 64
MOST_DECODERS = 8
# Smaller files are mostly Python's work to decode, which threads only slow down.
THREADED_BYTES = 6000


@dataclass(frozen=True)
class Batch:
    """Float images in [0, 1]. `errors` holds, by position, why a blank stands in for one."""

    rows: Rows
    pixels: Tensor
    errors: dict[int, str]


@dataclass(frozen=True)
class ImageSet:
    """Some rows of a source, read a batch at a time. Iterating gives float pixels."""

    source: Source
    geometry: Geometry
    batch_size: int
    rows: Rows

    @classmethod
    def of(cls, source: Source, geometry: Geometry, batch_size: int) -> Self:
        return cls(source, geometry, batch_size, np.arange(len(source)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> Self:
        return replace(self, rows=self.rows[which])

    def __iter__(self) -> Iterator[Tensor]:
        for batch in self.batches():
            self.refuse_errors(batch)
            yield batch.pixels

    def refuse_errors(self, batch: Batch) -> None:
        for position, error in batch.errors.items():
            raise ValueError(f"{self.name(batch.rows[position])}: {error}")

    def name(self, row: int) -> str:
        return self.source.name(row) or f"image {row}"

    def tracked(self, description: str) -> Iterator[Tensor]:
        """Iterate with a progress bar."""
        with progress(description, len(self)) as advance:
            for pixels in self:
                yield pixels
                advance(len(pixels))

    def split(self) -> list[Self]:
        """A set for each batch."""
        return [self[row : row + self.batch_size] for row in range(0, len(self), self.batch_size)]

    def batches(self) -> Iterator[Batch]:
        """Iterate without stopping at images that cannot be read."""
        parts = [part.rows for part in self.split()]
        if not self._repays_threads():
            for rows in parts:
                yield self._read_at_once(rows) or self._batch(rows, map(self._read, rows.tolist()))
            return
        with ThreadPoolExecutor(min(MOST_DECODERS, os.cpu_count() or 1)) as pool:
            # `map` starts work at once, so the next batch is decoded while this one is in use.
            started = ((rows, pool.map(self._read, rows.tolist())) for rows in parts)
            current = next(started)
            for following in started:
                yield self._batch(*current)
                current = following
            yield self._batch(*current)

    def _repays_threads(self) -> bool:
        sample = self.rows[:: len(self) // 4 + 1].tolist()
        return len(self) > 1 and max(map(self.source.encoded_size, sample)) >= THREADED_BYTES

    def _read_at_once(self, rows: Rows) -> Batch | None:
        if not isinstance(self.source, ArraySource):
            return None
        if self.source.array.shape[1:] != self.geometry.shape:
            return None
        pixels = self.source.pixels(rows)
        return None if range_trouble(pixels) else Batch(rows, to_float(pixels), {})

    def _read(self, row: int) -> Tensor | str:
        """The image at the model's shape, or what is wrong with it."""
        try:
            raw = self.source.pixels(row)
            return range_trouble(raw) or self.geometry.shaped(raw)
        except ValueError as error:
            return str(error)

    def _batch(self, rows: Rows, read: Iterable[Tensor | str]) -> Batch:
        pixels, errors = torch.zeros(len(rows), *self.geometry.shape), {}
        for position, image in enumerate(read):
            if isinstance(image, str):
                errors[position] = image
            else:
                pixels[position] = to_float(image)
        return Batch(rows, pixels, errors)


def height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


def common_shape(source: Source, size: int | tuple[int, int] | None) -> tuple[int, int, int]:
    """The most channels in a sample of the images, and `size` or else the one size they have."""
    shapes, failure = set(), ""
    for row in np.unique(np.linspace(0, len(source) - 1, SHAPE_SAMPLE).astype(int)).tolist():
        try:
            shapes.add(tuple(source.pixels(row).shape))
        except ValueError as error:
            failure = f"{source.name(row) or f'image {row}'}: {error}"
    if not shapes:
        raise ValueError(failure)
    sizes = {shape[1:] for shape in shapes} if size is None else {height_and_width(size)}
    if len(sizes) > 1:
        seen = short_list(f"{height}x{width}" for height, width in sorted(sizes))
        raise ValueError(
            f"the images differ in size ({seen}); give the model's with size= (--size)"
        )
    height, width = sizes.pop()
    return max(shape[0] for shape in shapes), height, width
