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
from meetsafe.data.sources.arrays import ArraySource
from meetsafe.data.sources.base import Source
from meetsafe.data.sources.hugging_face import HuggingFaceSource, is_hugging_face, streamed_rows
from meetsafe.data.sources.items import (
    Bytes,
    ItemSource,
    is_file_object,
    is_one_image,
    split_item,
)
from meetsafe.data.sources.paths import path_sources
from meetsafe.data.sources.spool import SpooledSource
from meetsafe.support.feedback import short_list

# The rows of a streamed data set are judged this many at a time.
STREAMED_ROWS = 64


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
        yield from path_sources([Path(images)], channels, untrusted)
    elif isinstance(images, Image.Image | Bytes) or is_file_object(images):
        yield ItemSource([(images, labels)], channels)
    elif isinstance(images, Sequence) and all(isinstance(i, str | os.PathLike) for i in images):
        yield from path_sources([Path(path) for path in images], channels, untrusted)
    elif isinstance(images, Mapping) and hasattr(images, "cast_column"):
        raise ValueError(f"give one split of the data set, which has {short_list(images)}")
    elif is_hugging_face(images) and hasattr(images, "__len__"):
        yield HuggingFaceSource(images, channels)
    elif is_hugging_face(images):
        yield from _streamed(*streamed_rows(images), channels, untrusted)
    elif _is_indexed(images):
        yield ItemSource(images, channels)
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        yield from _streamed(images, None, channels, untrusted)
    else:
        raise ValueError(
            "images must be a tensor, an array, PIL images, bytes, open files, paths, a folder, an "
            f"archive, a Dataset or a DataLoader, not {type(images).__name__}"
        )


def _streamed(
    stream: Iterable[Any], class_names: Sequence[str] | None, channels: int | None, untrusted: bool
) -> Iterator[Source]:
    for are_rows, items in groupby(stream, _is_file_row):
        while are_rows and (rows := list(islice(items, STREAMED_ROWS))):
            yield ItemSource(rows, channels, class_names)
        for item in items:
            # A list of nothing but images is a batch, not an image and its label.
            is_batch = isinstance(item, list) and len(item) > 1 and all(map(is_one_image, item))
            batch, batch_labels = (item, None) if is_batch else split_item(item)
            yield from sources(batch, channels, batch_labels, untrusted=untrusted)


def _is_file_row(item: Any) -> bool:
    """Whether this is one row of a data set. Arrays are not collected: a stream may reuse them."""
    if not isinstance(item, Mapping):
        return False
    image = split_item(item)[0]
    return isinstance(image, bytes | Image.Image | Mapping)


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
