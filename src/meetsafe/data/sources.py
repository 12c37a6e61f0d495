"""Where images come from. Each source gives raw pixels by row, without holding them all."""

import mmap
import os
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from meetsafe.data.arrays import Array, as_batch, as_tensor, label_array
from meetsafe.data.decode import decoded
from meetsafe.data.depth import DeepImage
from meetsafe.data.folders import IMAGE_SUFFIXES, find_images
from meetsafe.ops.squeezers import from_levels, to_bytes
from meetsafe.support.feedback import first_line

IMAGE_KEYS = ("image", "images", "img", "pixel_values")
LABEL_KEYS = ("label", "labels")


class Source(ABC):
    """Rows of images. `pixels` raises ValueError for a row that cannot be read."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pixels(self, row: int) -> Tensor | DeepImage:
        """Return one image as (C, H, W) at its own size: uint8, float, or deeper integers."""

    def name(self, row: int) -> str | None:
        return None

    def encoded_size(self, row: int) -> int:
        """Return the size of the image's file in bytes, or 0. Large files are read in threads."""
        return 0

    def labels(self) -> Sequence[Any] | Array | None:
        """Return the labels that came with the images, if any."""
        return None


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

    def pixels(self, row: Any) -> Tensor:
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


class FileSource(Source):
    """Image files; `folder` is where they were found, if they were not named one by one."""

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        self.paths, self.folder = paths, folder

    def __len__(self) -> int:
        return len(self.paths)

    def pixels(self, row: int) -> Tensor | DeepImage:
        return decoded(self.paths[row])

    def name(self, row: int) -> str:
        return str(self.paths[row])

    def encoded_size(self, row: int) -> int:
        try:
            return self.paths[row].stat().st_size
        except (OSError, ValueError):
            return 0


class Uploads(Source):
    """Image files in memory, each as its name and its bytes."""

    def __init__(self, files: Sequence[tuple[str, bytes]]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def pixels(self, row: int) -> Tensor | DeepImage:
        return decoded(self.files[row][1])

    def name(self, row: int) -> str:
        return self.files[row][0]

    def encoded_size(self, row: int) -> int:
        return len(self.files[row][1])


class ItemSource(Source):
    """A list or a map-style Dataset of images, or of (image, label) pairs or dicts."""

    def __init__(self, items: Any, channels: int | None) -> None:
        self.items, self.channels = items, channels

    def __len__(self) -> int:
        return len(self.items)

    def pixels(self, row: int) -> Tensor | DeepImage:
        image = _split_item(self.items[row])[0]
        if isinstance(image, Image.Image):
            return decoded(image)
        if isinstance(image, str | os.PathLike):
            return decoded(Path(image))
        if not isinstance(image, Tensor | np.ndarray):
            raise ValueError(f"expected an image, got {type(image).__name__}")
        batch = as_batch(image[None] if image.ndim == 3 else image, self.channels)
        if len(batch) != 1:
            raise ValueError(f"expected one image, got a batch shaped {tuple(image.shape)}")
        return as_tensor(batch[0])

    def labels(self) -> list[Any] | None:
        if _split_item(self.items[0])[1] is None:
            return None
        return [_split_item(self.items[row])[1] for row in range(len(self))]


class SpooledSource(Source):
    """A stream copied to a temporary file, so that it is read once and can be revisited."""

    def __init__(self, stream: Iterable[Source]) -> None:
        self._labels: list[Any] = []
        self._names: list[str | None] = []
        self._places: list[tuple[int, tuple[int, ...], np.dtype[Any]]] = []
        self._deep: dict[int, DeepImage] = {}
        with tempfile.TemporaryFile() as file:
            for source in stream:
                labels = source.labels()
                self._labels += [] if labels is None else label_array(labels).tolist()
                for row in range(len(source)):
                    if isinstance(pixels := source.pixels(row), DeepImage):
                        array = np.ascontiguousarray(pixels.samples)
                        self._deep[len(self)] = replace(pixels, samples=np.empty(0, np.uint16))
                    else:
                        array = _compact(pixels.cpu()).contiguous().numpy()
                    self._places.append((file.tell(), array.shape, array.dtype))
                    self._names.append(source.name(row))
                    file.write(array.data)
            # The duplicate handle keeps the unnamed file alive for as long as this object.
            self._file = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()

    def __len__(self) -> int:
        return len(self._places)

    def pixels(self, row: int) -> Tensor | DeepImage:
        offset, shape, dtype = self._places[row]
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(array.data)
        deep = self._deep.get(row)
        return torch.from_numpy(array) if deep is None else replace(deep, samples=array)

    def name(self, row: int) -> str | None:
        return self._names[row]

    def labels(self) -> list[Any] | None:
        return self._labels or None


def _compact(pixels: Tensor) -> Tensor:
    """Return the pixels as uint8 if that loses nothing, and otherwise as float32."""
    if pixels.dtype == torch.uint8:
        return pixels
    as_bytes = to_bytes(pixels)
    return as_bytes if torch.equal(from_levels(as_bytes), pixels) else pixels.float()


def _split_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label, if any, in what a Dataset or a DataLoader gives."""
    if isinstance(item, Mapping):
        images = [item[key] for key in IMAGE_KEYS if key in item]
        if not images:
            raise ValueError(f"expected one of the keys {IMAGE_KEYS}, got {tuple(item)}")
        return images[0], next((item[key] for key in LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _array_file(path: Path, channels: int | None) -> ArraySource:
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


def holds_many(path: Path) -> bool:
    return path.suffix.lower() in {".npz", ".npy"} or path.is_dir()


def _path_source(path: Path, channels: int | None, untrusted: bool) -> Source:
    if path.is_dir():
        return FileSource(find_images(path, untrusted=untrusted), path)
    return _array_file(path, channels) if holds_many(path) else FileSource([path])


def sources(
    images: Any, channels: int | None, labels: Any = None, *, untrusted: bool = True
) -> Iterator[Source]:
    """Yield one source for `images`, or one for each batch if it can only be iterated.

    Folders are searched as a scan must search them; see `find_images` for `untrusted`.
    """
    if isinstance(images, Source):
        yield images
    elif isinstance(images, Tensor | np.ndarray):
        yield ArraySource(images, channels, None if labels is None else label_array(labels))
    elif isinstance(images, str | os.PathLike):
        yield _path_source(Path(images), channels, untrusted)
    elif isinstance(images, Image.Image):
        yield ItemSource([(images, labels)], channels)
    elif isinstance(images, Sequence) and all(isinstance(i, str | os.PathLike) for i in images):
        paths = [Path(path) for path in images]
        if any(map(holds_many, paths)):
            yield from (_path_source(path, channels, untrusted) for path in paths)
        else:
            yield FileSource(paths)
    elif _is_indexed(images):
        yield ItemSource(images, channels)
    elif isinstance(images, Iterable) and not isinstance(images, bytes | Mapping):
        for item in images:
            # A list of nothing but images is a batch, not an image and its label.
            is_batch = isinstance(item, list) and len(item) > 1 and all(map(_is_one_image, item))
            batch, batch_labels = (item, None) if is_batch else _split_item(item)
            yield from sources(batch, channels, batch_labels, untrusted=untrusted)
    else:
        raise ValueError(
            "images must be a tensor, an array, PIL images, paths, a folder, a Dataset or a "
            f"DataLoader, not {type(images).__name__}"
        )


def _is_one_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return Path(value).suffix.lower() in IMAGE_SUFFIXES
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) == 3


def _is_indexed(images: Any) -> bool:
    if isinstance(images, IterableDataset | bytes | Mapping):
        return False
    if isinstance(images, Sequence):
        return getattr(_split_item(images[0])[0], "ndim", 0) < 4
    return isinstance(images, Dataset) or (
        hasattr(images, "__getitem__") and hasattr(images, "__len__")
    )


def single_source(images: Any, channels: int | None) -> Source:
    """Return all of `images` as one source that can be read again. Hidden files are skipped."""
    stream = sources(images, channels, untrusted=False)
    first = list(islice(stream, 2))
    source = first[0] if len(first) == 1 else SpooledSource(chain(first, stream))
    if len(source) == 0:
        raise ValueError("no images were given")
    return source
