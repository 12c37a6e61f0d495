"""Choosing the source for whatever the user gave."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from meetsafe.data.arrays import label_array
from meetsafe.data.folders import find_images
from meetsafe.data.sources.arrays import ARRAY_SUFFIXES, ArraySource, array_file
from meetsafe.data.sources.base import Source
from meetsafe.data.sources.files import FileSource
from meetsafe.data.sources.items import (
    Bytes,
    ItemSource,
    is_file_object,
    is_one_image,
    is_row,
    split_item,
)
from meetsafe.data.sources.spool import SpooledSource

# The rows of a streamed data set are judged this many at a time.
STREAMED_ROWS = 64


def holds_many(path: Path) -> bool:
    return path.suffix.lower() in ARRAY_SUFFIXES or path.is_dir()


def _path_source(path: Path, channels: int | None, untrusted: bool) -> Source:
    if path.is_dir():
        return FileSource(find_images(path, untrusted=untrusted), path)
    return array_file(path, channels) if holds_many(path) else FileSource([path])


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
    elif isinstance(images, Image.Image | Bytes) or is_file_object(images):
        yield ItemSource([(images, labels)], channels)
    elif isinstance(images, Sequence) and all(isinstance(i, str | os.PathLike) for i in images):
        paths = [Path(path) for path in images]
        if any(map(holds_many, paths)):
            yield from (_path_source(path, channels, untrusted) for path in paths)
        else:
            yield FileSource(paths)
    elif _is_indexed(images):
        yield ItemSource(images, channels)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        yield from _streamed(images, channels, untrusted)
    else:
        raise ValueError(
            "images must be a tensor, an array, PIL images, bytes, open files, paths, a folder, a "
            f"Dataset or a DataLoader, not {type(images).__name__}"
        )


def _streamed(stream: Iterable[Any], channels: int | None, untrusted: bool) -> Iterator[Source]:
    done = 0
    for are_rows, items in groupby(stream, _is_file_row):
        while are_rows and (rows := list(islice(items, STREAMED_ROWS))):
            yield ItemSource(rows, channels, first=done)
            done += len(rows)
        for item in items:
            # A list of nothing but images is a batch, not an image and its label.
            is_batch = isinstance(item, list) and len(item) > 1 and all(map(is_one_image, item))
            batch, batch_labels = (item, None) if is_batch else split_item(item)
            yield from sources(batch, channels, batch_labels, untrusted=untrusted)


def _is_file_row(item: Any) -> bool:
    """Whether this is one row of a data set. Arrays are not collected: a stream may reuse them."""
    return is_row(item) and isinstance(split_item(item)[0], bytes | Mapping | Image.Image)


def _is_indexed(images: Any) -> bool:
    if isinstance(images, IterableDataset | Mapping):
        return False
    if isinstance(images, Sequence):
        return getattr(split_item(images[0])[0], "ndim", 0) < 4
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
