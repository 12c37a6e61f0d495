"""The images in archives, WebDataset shards and tables."""

import json
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from meetsafe.data.columns import label_key
from meetsafe.data.folders import (
    ARCHIVE_SUFFIXES,
    LABEL_FILE,
    TABLE_SUFFIXES,
    Paths,
    is_example,
    is_hidden,
    may_be_image,
    note_skipped,
)
from meetsafe.data.opening import looks_like_image
from meetsafe.data.packed.archives import archive_members
from meetsafe.data.packed.member import MEBIBYTE, Member, unreadable
from meetsafe.data.sources.files import FileSource, LabelFile
from meetsafe.support.feedback import short_list

# A compressed tar or a table can only be read from its start. A scan holds this much of it at a
# time. Whatever reads its images more than once holds all their files, up to the second limit.
SCANNED_BYTES, MAX_HELD_BYTES = 32 * MEBIBYTE, 4096 * MEBIBYTE
MEMBER_OVERHEAD = 1024
NESTED = "an archive or a table inside an archive is not opened; unpack the outer one first"


class PackedSource(FileSource):
    """Members of archives or tables. Their `paths` exist only in name, below the first archive."""

    def __init__(self, members: list[Member], root: Path, sheets: Sequence[Member] = ()) -> None:
        self.members, self._sheet = members, None
        digits = len(str(len(members)))
        places = [each.place or f"{row:0{digits}}" for row, each in enumerate(members)]
        # An archive often wraps everything in one folder, which is then not a class.
        top = posixpath.commonpath(list({posixpath.dirname(place) for place in places}))
        for sheet in sheets:
            if f"{top}/".startswith(sheet.place[: -len(LABEL_FILE)]):
                self._sheet = sheet
        if self._sheet is not None:
            top = self._sheet.place[: -len(LABEL_FILE)]
        super().__init__(Paths([f"{root}/{place}" for place in places]), root / top)

    def image(self, row: int) -> bytes:
        return self.members[row].read()

    def name(self, row: int) -> str:
        return self.members[row].name

    def encoded_size(self, row: int) -> int:
        return self.members[row].size

    def label_file(self) -> LabelFile | None:
        if self._sheet is None or self.folder is None:
            return None
        return LabelFile(self.folder / LABEL_FILE, self._sheet.read())

    def labels(self) -> list[Any] | None:
        missing = [each.name for each in self.members if each.label is None]
        if missing and len(missing) < len(self):
            raise ValueError(f"no label for {short_list(missing)}, though other images have one")
        return None if missing else [each.label for each in self.members]

    def class_names(self) -> Sequence[str] | None:
        names = self.members[0].class_names
        if any(
            each.class_names is not names and each.class_names != names for each in self.members
        ):
            raise ValueError("the tables number their classes differently; give one data set")
        return names


def is_packed(path: Path) -> bool:
    """Whether the file is named as an archive or a table, and is not an image in spite of that."""
    is_named_so = path.name.lower().endswith(ARCHIVE_SUFFIXES + TABLE_SUFFIXES)
    return is_named_so and not looks_like_image(path, if_damaged=False)


def _members(path: Path) -> Iterator[Member]:
    """Yield all that the file holds. Raise ValueError if the file itself is at fault."""
    try:
        if path.name.lower().endswith(TABLE_SUFFIXES):
            from meetsafe.data.packed.tables import table_members

            yield from table_members(path)
        else:
            yield from archive_members(path)
    except ValueError:
        raise
    except Exception as error:  # Each format has its own kinds of error.
        raise unreadable(error) from error


def _is_nested(member: Member) -> bool:
    return member.place.lower().endswith(ARCHIVE_SUFFIXES + TABLE_SUFFIXES)


def _held(member: Member) -> int:
    return member.size + MEMBER_OVERHEAD if isinstance(member.content, bytes) else 0


def scanned_parts(path: Path) -> Iterator[PackedSource]:
    """Yield whatever may be an image, in parts. A fault of the whole file is the last row."""
    part: list[Member] = []
    skipped: list[str] = []
    held = found = 0
    try:
        for member in _members(path):
            if _is_nested(member):
                member.content = NESTED
            elif member.place and not may_be_image(PurePosixPath(member.place), member.read):
                skipped.append(PurePosixPath(member.place).name)
                continue
            part.append(member)
            found, held = found + 1, held + _held(member)
            if held > SCANNED_BYTES:
                yield PackedSource(part, path)
                part, held = [], 0
        unexpected = [name for name in skipped if not name.endswith((".cls", ".json"))]
        note_skipped(path, found, unexpected if found else skipped, untrusted=True)
    except ValueError as error:
        part.append(Member(str(path), "", 0, str(error).removeprefix(f"{path}: ")))
    if part:
        yield PackedSource(part, path)


def packed_data_set(paths: Sequence[Path]) -> PackedSource:
    """Return the images of all these files, with their labels. A faulty file is a ValueError."""
    images: list[Member] = []
    sheets: list[Member] = []
    held = 0
    for path in paths:
        first, skipped, labels = len(images), [], {}
        try:
            for member in _members(path):
                place = PurePosixPath(member.place)
                if any(map(is_hidden, place.parts)) or _is_nested(member):
                    skipped.append(place.name + " (not opened)" * _is_nested(member))
                elif place.name.lower() == LABEL_FILE:
                    sheets.append(member)
                elif place.suffix in {".cls", ".json"}:
                    if (label := _label_in(member)) is not None:
                        labels[member.place.removesuffix(place.suffix)] = label
                elif not member.place or is_example(place, member.read):
                    images.append(member)
                    _check_held(held := held + _held(member))
                else:
                    skipped.append(place.name)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        note_skipped(path, len(images) - first, skipped, untrusted=False)
        for member in images[first:] if labels else ():
            member.label = labels.get(member.place.rpartition(".")[0])
    if len(paths) > 1 and sheets:
        raise ValueError(f"{sheets[0].name}: give an archive that has a {LABEL_FILE} on its own")
    return PackedSource(images, paths[0], sheets)


def _check_held(size: int) -> None:
    if size > MAX_HELD_BYTES:
        raise ValueError(
            f"past the limit of {MAX_HELD_BYTES // MEBIBYTE:,} MiB of images from compressed tars "
            "and tables; give fewer shards, or a zip, a plain tar, a folder or a Dataset"
        )


def _label_in(sidecar: Member) -> int | str | None:
    """Return the label in a WebDataset sample's .cls or .json file, if it has one."""
    try:
        if sidecar.place.endswith(".cls"):
            return sidecar.read().decode().strip()
        about = json.loads(sidecar.read()) if sidecar.size < MEBIBYTE else None
    except (ValueError, RecursionError):
        return None
    label = about.get(label_key(about)) if isinstance(about, dict) else None
    return label if isinstance(label, int | str) else None
