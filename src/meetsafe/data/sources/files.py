"""Image files, on disk or in memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from meetsafe.data.folders import LABEL_FILE
from meetsafe.data.sources.base import Source


class LabelFile(NamedTuple):
    """`content` is given if the file cannot be read from its path."""

    path: Path
    content: bytes | None = None


class FileSource(Source):
    """Image files; `folder` is where they were found, if they were not named one by one."""

    holds_files = True

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        self.paths, self.folder = paths, folder

    def __len__(self) -> int:
        return len(self.paths)

    def image(self, row: int) -> Path | bytes:
        return self.paths[row]

    def name(self, row: int) -> str:
        return str(self.paths[row])

    def encoded_size(self, row: int) -> int:
        try:
            return self.paths[row].stat().st_size
        except (OSError, ValueError):
            return 0

    def label_file(self) -> LabelFile | None:
        entries = self.folder.iterdir() if self.folder else ()
        return next((LabelFile(each) for each in entries if each.name.lower() == LABEL_FILE), None)


class Uploads(Source):
    """Image files in memory, each as its name and its bytes."""

    holds_files = True

    def __init__(self, files: Sequence[tuple[str, bytes]]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def image(self, row: int) -> bytes:
        return self.files[row][1]

    def name(self, row: int) -> str:
        return self.files[row][0]

    def encoded_size(self, row: int) -> int:
        return len(self.files[row][1])
