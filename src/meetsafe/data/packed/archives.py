"""Listing the files in a zip or a tar, without writing any of them to disk."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from meetsafe.data.packed.member import MEBIBYTE, Allowance, Member, size_problem

DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7z": lzma.open,
}
# The longest record of a tar's own, such as a long name. tarfile would read one of any length.
MAX_HEADER_BYTES = 65536
# The parts of a name that would lead out of a folder: ".." and a Windows drive.
ESCAPING = re.compile(r"^\.\.$|(?<=^.):")


def archive_members(path: Path) -> Iterator[Member]:
    """Yield the files in the archive's order. Only those of a compressed tar are read at once."""
    with path.open("rb") as file:
        start = file.read(4)
    return _zip_members(path) if start in {b"PK\3\4", b"PK\5\6"} else _tar_members(path, start)


def _member(path: Path, name: str, size: int, content: bytes | Callable[[], bytes] | str) -> Member:
    parts = [ESCAPING.sub("_", part) for part in re.split(r"[/\\]", name) if part not in {"", "."}]
    place = "/".join(parts) or "_"
    return Member(f"{path}/{place}", place, size, content)


def _zip_members(path: Path) -> Iterator[Member]:
    archive = zipfile.ZipFile(path)  # It closes once no member refers to it.
    Allowance(path).check(sum(entry.file_size for entry in archive.infolist()))
    for entry in archive.infolist():
        problem = size_problem(entry.file_size)
        if entry.flag_bits & 1:
            problem = "it is encrypted; unpack the archive yourself"
        elif entry.compress_type not in {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            # zipfile puts no bound on what the other methods unpack.
            problem = "its method of compression is not read; zip it with the usual one, deflate"
        if entry.file_size or not entry.filename.endswith(("/", "\\")):
            content = problem or partial(_unzipped, archive, entry)
            yield _member(path, entry.filename, entry.file_size, content)


def _unzipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    with archive.open(entry) as file:
        # Without a count, it would unpack all of an entry that understates its size.
        return file.read(entry.file_size + 1)


class _Forward:
    """What tarfile reads headers from. It never goes back, nor past the allowance."""

    def __init__(self, file: Any, allowance: Allowance) -> None:
        self._file, self._allowance, self._last = file, allowance, b""
        self.tell = file.tell

    def seek(self, position: int) -> None:
        if position < self.tell():
            raise tarfile.ReadError("a header is damaged")
        self._allowance.check(position)
        self._file.seek(position)

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        self._last = self.take(size)
        return self._last

    def take(self, size: int) -> bytes:
        self._allowance.check(self.tell() + size)
        return bytes(self._file.read(size))

    def check_end(self) -> None:
        """Refuse anything but zeros after the last file. tarfile takes damage for the end."""
        block = self._last if len(self._last) == tarfile.BLOCKSIZE else b"cut off"
        while block:
            if block.count(0) < len(block):
                raise tarfile.ReadError("it is damaged or cut off, or has data after its end")
            block = self.take(MEBIBYTE)


def _tar_members(path: Path, start: bytes) -> Iterator[Member]:
    decompressor = DECOMPRESSORS.get(start[:3])
    with decompressor(path) if decompressor else path.open("rb") as file:
        stream: Any = _Forward(file, Allowance(path))
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            while entry := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]
                if entry.isdir():
                    continue
                content: bytes | Callable[[], bytes] | str
                if not entry.isfile() or entry.issparse() or entry.size < 0:
                    content = "it is a link or a special file; pack the file itself"
                elif problem := size_problem(entry.size):
                    content = problem
                elif decompressor:
                    content = stream.take(entry.size)
                else:
                    content = partial(_read_at, path, entry.offset_data, entry.size)
                yield _member(path, entry.name, entry.size, content)
        stream.check_end()


def _read_at(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
