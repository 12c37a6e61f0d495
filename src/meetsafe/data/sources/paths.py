"""Choosing the sources for paths: image files, folders, arrays, archives and tables."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from meetsafe.data.folders import TABLE_SUFFIXES, Paths, find_images
from meetsafe.data.sources.arrays import ARRAY_SUFFIXES, array_file
from meetsafe.data.sources.base import Source
from meetsafe.data.sources.files import FileSource
from meetsafe.data.sources.packed import is_packed, packed_data_set, scanned_parts
from meetsafe.support.feedback import short_list

SPLIT = re.compile(r"(?<![a-z])(train|test|val)(?:ing|id|idation)?(?![a-z])")


def holds_many(path: Path) -> bool:
    return _kind(path) != "image"


def _kind(path: Path) -> str:
    if path.is_dir():
        return "folder"
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return "array"
    return "packed" if is_packed(path) else "image"


def path_sources(paths: Sequence[Path], channels: int | None, untrusted: bool) -> Iterator[Source]:
    """Yield the sources in order. Neighbouring image files, or shards of a data set, share one."""
    for kind, group in groupby(paths, _kind):
        if kind == "image":
            yield FileSource(list(group))
        elif kind == "packed":
            yield from _packed(list(group), untrusted)
        elif kind == "array":
            yield from (array_file(path, channels) for path in group)
        else:
            for folder in group:
                yield from _in_folder(folder, untrusted)


def _packed(paths: Sequence[Path], untrusted: bool) -> Iterator[Source]:
    if untrusted:
        for path in paths:
            yield from scanned_parts(path)
    elif paths:
        yield packed_data_set(paths)


def _in_folder(folder: Path, untrusted: bool) -> Iterator[Source]:
    found = find_images(folder, untrusted=untrusted)
    packed = list(filter(is_packed, found))
    if len(packed) < len(found):
        # A table among uploads is not opened, since pyarrow trusts the sizes that it states.
        packed = [path for path in packed if not path.name.lower().endswith(TABLE_SUFFIXES)]
        apart = set(packed)
        loose = Paths([str(path) for path in found if path not in apart]) if apart else found
        yield FileSource(loose, folder)
    elif not untrusted:
        # Hugging Face writes what it derives from a saved data set beside the data set.
        packed = [path for path in packed if not path.match("cache-*.arrow")] or packed
        _refuse_mixed_splits(folder, packed)
    yield from _packed(packed, untrusted)


def _refuse_mixed_splits(folder: Path, shards: Sequence[Path]) -> None:
    """A guard that is fitted or audited on the model's training images would mislead."""
    words = (SPLIT.findall(str(path.relative_to(folder)).lower()) for path in shards)
    if len(splits := sorted({found[-1] for found in words if found})) > 1:
        raise ValueError(
            f"{folder}: it holds several splits ({short_list(splits)}); give one file, or a folder "
            "with the shards of one split"
        )
