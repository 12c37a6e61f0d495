"""Batches of images at a model's shape."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.arrays import range_trouble
from meetsafe.data.geometry import Geometry, to_float
from meetsafe.data.sources import ArraySource, Source
from meetsafe.feedback import progress

Rows = NDArray[np.int64]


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

    def batches(self) -> Iterator[Batch]:
        """Iterate without stopping at images that cannot be read."""
        for start in range(0, len(self), self.batch_size):
            rows = self.rows[start : start + self.batch_size]
            yield self._read_at_once(rows) or self._read_one_by_one(rows)

    def _read_at_once(self, rows: Rows) -> Batch | None:
        if not isinstance(self.source, ArraySource):
            return None
        if self.source.array.shape[1:] != self.geometry.shape:
            return None
        pixels = self.source.pixels(rows)
        return None if range_trouble(pixels) else Batch(rows, to_float(pixels), {})

    def _read_one_by_one(self, rows: Rows) -> Batch:
        pixels, errors = torch.zeros(len(rows), *self.geometry.shape), {}
        for position, row in enumerate(rows.tolist()):
            try:
                raw = self.source.pixels(row)
                if trouble := range_trouble(raw):
                    raise ValueError(trouble)
                pixels[position] = self.geometry.conform(raw)
            except ValueError as error:
                errors[position] = str(error)
        return Batch(rows, pixels, errors)
