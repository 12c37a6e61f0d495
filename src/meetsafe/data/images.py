"""Batches of images at a model's shape."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.arrays import range_error
from meetsafe.data.depth import (
    DEPTHS,
    FLOAT_DEPTH,
    DeepImage,
    is_between_levels,
    low_limit,
    white_at,
)
from meetsafe.data.geometry import Geometry, to_float
from meetsafe.data.sources import ArraySource, Source
from meetsafe.support.feedback import progress, short_list, warn

Rows = NDArray[np.int64]

SHAPE_SAMPLE = 64
# A few images tell whether they are deep. If so, many more are needed to find the brightest.
KIND_SAMPLE, DEPTH_SAMPLE = 15, 1000
MOST_DECODERS = 8
# Decoding smaller files is mostly Python code, which threads only slow down.
THREADED_BYTES = 6000


class Shaped(NamedTuple):
    """An image at the model's shape, and the share of the original that is left in it."""

    pixels: Tensor
    seen: float


@dataclass(frozen=True)
class Batch:
    """Float images in [0, 1].

    An unreadable image is black, and `errors` maps its position to why. `seen` maps the position
    of each cropped image to the share of it that is left.
    """

    rows: Rows
    pixels: Tensor
    errors: dict[int, str]
    seen: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ImageSet:
    """Some rows of a source, read a batch at a time. Iterating gives float pixels.

    `first` is the number of images before this source, if it is part of a stream.
    """

    source: Source
    geometry: Geometry
    batch_size: int
    rows: Rows
    first: int = 0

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
        return self.source.name(row) or f"image {self.first + row}"

    def tracked(self, description: str) -> Iterator[Tensor]:
        """Iterate with a progress bar."""
        with progress(description, len(self)) as advance:
            for pixels in self:
                yield pixels
                advance(len(pixels))

    def split(self) -> list[Self]:
        """Return one set for each batch."""
        return [self[row : row + self.batch_size] for row in range(0, len(self), self.batch_size)]

    def batches(self) -> Iterator[Batch]:
        """Iterate without stopping at images that cannot be read."""
        parts = [part.rows for part in self.split()]
        if not self._threads_are_faster():
            for rows in parts:
                yield self._read_at_once(rows) or self._batch(rows, map(self.read, rows.tolist()))
            return
        with ThreadPoolExecutor(min(MOST_DECODERS, os.cpu_count() or 1)) as pool:
            # `map` starts work at once, so the next batch is decoded while this one is in use.
            started = ((rows, pool.map(self.read, rows.tolist())) for rows in parts)
            current = next(started)
            for following in started:
                yield self._batch(*current)
                current = following
            yield self._batch(*current)

    def _threads_are_faster(self) -> bool:
        sample = self.rows[:: len(self) // 4 + 1].tolist()
        return len(self) > 1 and max(map(self.source.encoded_size, sample)) >= THREADED_BYTES

    def _read_at_once(self, rows: Rows) -> Batch | None:
        if not isinstance(self.source, ArraySource):
            return None
        if self.source.array.shape[1:] != self.geometry.shape:
            return None
        pixels = self.source.image(rows)
        return None if range_error(pixels) else Batch(rows, to_float(pixels), {})

    def frames(self, row: int) -> list[Shaped]:
        """Return every frame of one row. Raise ValueError if any of them cannot be read."""
        return [self._shaped(frame) for frame in self.source.frames(row)]

    def _shaped(self, raw: Tensor | DeepImage) -> Shaped:
        if not isinstance(raw, DeepImage) and (problem := range_error(raw)):
            raise ValueError(problem)
        return Shaped(self.geometry.shaped(raw), self.geometry.share_seen(*raw.shape[1:]))

    def read(self, row: int) -> Shaped | str:
        """Return the image at the model's shape, or a message that says what is wrong with it."""
        try:
            return self._shaped(self.source.pixels(row))
        except ValueError as error:
            return str(error)

    def _batch(self, rows: Rows, read: Iterable[Shaped | str]) -> Batch:
        batch = Batch(rows, torch.zeros(len(rows), *self.geometry.shape), {})
        for position, image in enumerate(read):
            if isinstance(image, str):
                batch.errors[position] = image
                continue
            batch.pixels[position] = to_float(image.pixels)
            if image.seen < 1:
                batch.seen[position] = image.seen
        return batch


def height_and_width(size: int | tuple[int, int]) -> tuple[int, int]:
    height, width = np.broadcast_to(size, 2).tolist()
    return height, width


def spread_rows(count: int, most: int) -> Rows:
    """Return at most `most` rows, evenly spaced."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.int64))


def _sample(source: Source, most: int) -> Iterator[Tensor | DeepImage]:
    """Yield the readable images among evenly spaced ones. Raise ValueError if there are none."""
    rows, failures = spread_rows(len(source), most).tolist(), []
    for row in rows:
        try:
            yield source.pixels(row)
        except ValueError as error:
            failures.append(f"{source.name(row) or f'image {row}'}: {error}")
    if len(failures) == len(rows):
        raise ValueError(failures[-1])


def sampled_shapes(source: Source) -> set[tuple[int, ...]]:
    return {tuple(image.shape) for image in _sample(source, SHAPE_SAMPLE)}


def common_shape(source: Source, size: int | tuple[int, int] | None) -> tuple[int, int, int]:
    """Return the images' shape, judged from a sample. `size` overrides its height and width."""
    shapes = sampled_shapes(source)
    sizes = {shape[1:] for shape in shapes} if size is None else {height_and_width(size)}
    if len(sizes) > 1:
        seen = short_list(f"{height}x{width}" for height, width in sorted(sizes))
        raise ValueError(
            f"the images differ in size ({seen}); give the model's with size= (--size)"
        )
    height, width = sizes.pop()
    return max(shape[0] for shape in shapes), height, width


def _kind(image: Tensor | DeepImage) -> str:
    if isinstance(image, DeepImage):
        return "bytes" if image.is_scaled_8_bit else "deep"
    return "floats" if is_between_levels(image) else "bytes"


def with_depth(geometry: Geometry, source: Source, depth: int | None = None) -> Geometry:
    """Return the geometry with the depth of these clean images.

    Args:
        geometry: A model's input. If it has an integer depth from training, that is kept.
        source: The clean images. Most of them decide, so a few odd files change nothing.
        depth: The depth to use, whatever the images suggest.

    Raises:
        ValueError: If `depth` is not one of the usual depths.
    """
    if depth not in (None, *DEPTHS):
        raise ValueError(f"depth must be one of {short_list(DEPTHS)} bits, not {depth!r}")
    depth = depth or (geometry.depth if geometry.depth in DEPTHS else None)
    try:
        kinds = [_kind(image) for image in _sample(source, KIND_SAMPLE)]
    except ValueError:  # Whoever reads the images next reports each of them.
        kinds = ["bytes"]
    if (kind := max(kinds, key=kinds.count)) != "deep":
        return replace(geometry, depth=depth or (FLOAT_DEPTH if kind == "floats" else None))
    measured = [
        (image.bits, image.white, image.low_share())
        for image in _sample(source, DEPTH_SAMPLE)
        if isinstance(image, DeepImage)
    ]
    if depth is None and (bits := sorted(bits for bits, white, _ in measured if white is None)):
        # The brightest 2% of the images are ignored, so that a few hot pixels do not set the depth.
        depth = bits[-1 - len(bits) // 50]
        if depth < 16:
            warn(
                f"the images are read as {depth}-bit data, with {2**depth - 1} as white; if the "
                "model was trained on another range, give its bits with depth= (--depth)"
            )
    depth = depth or FLOAT_DEPTH
    # Half the limit leaves room for clean images that are darker than any seen here.
    dark = any(low > low_limit(white or white_at(depth)) / 2 for _, white, low in measured)
    return replace(geometry, depth=depth, dark=dark)
