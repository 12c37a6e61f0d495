"""Images in tensors, arrays and NumPy's files."""

import mmap
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from meetsafe.data.arrays import Array, as_batch, as_tensor
from meetsafe.data.sources.base import Source
from meetsafe.support.feedback import first_line

ARRAY_SUFFIXES = (".npz", ".npy")


class ArraySource(Source):
    def __init__(
        self, array: Array, channels: int | None, labels: Any = None, file: Path | None = None
    ) -> None:
        self.array = as_batch(array, channels)
        self._labels, self._file = labels, file
        base = array.base if isinstance(array, np.memmap) and array.mode == "r" else None
        self._mapping = base if isinstance(base, mmap.mmap) else None

    def __len__(self) -> int:
        return len(self.array)

    def image(self, row: Any) -> Tensor:
        """Return one image, or a batch if `row` is an array of rows."""
        pixels = as_tensor(self.array[row])
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            # Release the pages that were read, which would otherwise count as this process's
            # memory.
            self._mapping.madvise(mmap.MADV_DONTNEED)
        return pixels

    def name(self, row: int) -> str | None:
        return f"{self._file}[{row}]" if self._file else None

    def labels(self) -> Any:
        return self._labels


def array_file(path: Path, channels: int | None) -> ArraySource:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return ArraySource(loaded, channels, file=path)
        with loaded:
            if "images" not in loaded:
                raise ValueError(f"it needs an array named 'images', but has {loaded.files}")
            images = _mapped_member(loaded.zip, "images.npy")
            return ArraySource(images, channels, loaded.get("labels"), path)
    except (ValueError, OSError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path}: not a readable array of images: {first_line(error)}") from error


def _mapped_member(archive: zipfile.ZipFile, member: str) -> Array:
    """Unpack an archive's array to disk and map it, because NumPy would load all of it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        array: Array = np.load(archive.extract(member, folder), mmap_mode="r", allow_pickle=False)
        return array
