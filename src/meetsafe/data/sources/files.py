"""Image files, on disk or in memory."""

from collections.abc import Sequence
from pathlib import Path

from meetsafe.data.sources.base import Source


class FileSource(Source):
    """Image files; `folder` is where they were found, if they were not named one by one."""

    holds_files = True

    def __init__(self, paths: Sequence[Path], folder: Path | None = None) -> None:
        self.paths, self.folder = paths, folder

    def __len__(self) -> int:
        return len(self.paths)

    def image(self, row: int) -> Path:
        return self.paths[row]

    def name(self, row: int) -> str:
        return str(self.paths[row])

    def encoded_size(self, row: int) -> int:
        try:
            return self.paths[row].stat().st_size
        except (OSError, ValueError):
            return 0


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
