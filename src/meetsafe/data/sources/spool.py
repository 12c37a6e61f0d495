"""Keeping images that can only be iterated once."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.arrays import label_array
from meetsafe.data.decode import decoded
from meetsafe.data.depth import DeepImage
from meetsafe.data.sources.base import Source
from meetsafe.ops.squeezers import from_levels, to_bytes


class SpooledSource(Source):
    """A stream copied to a temporary file, so that it is read once and can be revisited."""

    def __init__(self, stream: Iterable[Source]) -> None:
        self._labels: list[Any] = []
        self._class_names: Sequence[str] | None = None
        self._names: list[str | None] = []
        self._places: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []
        self._deep: dict[int, DeepImage] = {}
        with tempfile.TemporaryFile() as file:
            for source in stream:
                labels, self._class_names = source.labels(), source.class_names()
                self._labels += [] if labels is None else label_array(labels).tolist()
                for row in range(len(source)):
                    array = self._as_array(source, row)
                    self._places.append((file.tell(), array.shape, array.dtype))
                    self._names.append(source.name(row))
                    file.write(array.data)
            # The duplicate handle keeps the unnamed file alive for as long as this object.
            self._file = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
        self.holds_files = all(len(shape) == 1 for _, shape, _ in self._places)

    def _as_array(self, source: Source, row: int) -> np.ndarray:
        """Return a file's bytes with one axis, since they are smaller, or else the pixels."""
        if isinstance(image := source.image(row), bytes):
            return np.frombuffer(image, np.uint8)
        pixels = image if isinstance(image, Tensor | DeepImage) else decoded(image)
        if isinstance(pixels, DeepImage):
            self._deep[len(self)] = replace(pixels, samples=np.empty(0, np.uint16))
            return np.ascontiguousarray(pixels.samples)
        return _compact(pixels.cpu()).contiguous().numpy()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __len__(self) -> int:
        return len(self._places)

    def image(self, row: int) -> bytes | Tensor | DeepImage:
        offset, shape, dtype = self._places[row]
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(array.data)
        if array.ndim == 1:
            return array.tobytes()
        deep = self._deep.get(row)
        return torch.from_numpy(array) if deep is None else replace(deep, samples=array)

    def name(self, row: int) -> str | None:
        return self._names[row]

    def labels(self) -> list[Any] | None:
        return self._labels or None

    def class_names(self) -> Sequence[str] | None:
        return self._class_names


def _compact(pixels: Tensor) -> Tensor:
    """Return the pixels as uint8 if that loses nothing, and otherwise as float32."""
    if pixels.dtype == torch.uint8:
        return pixels
    as_bytes = to_bytes(pixels)
    return as_bytes if torch.equal(from_levels(as_bytes), pixels) else pixels.float()
