"""Finding the images in a folder."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meetsafe.data.decode import looks_like_image
from meetsafe.support.feedback import short_list, warn

# The second line cannot be decoded. Listing it makes each such file an error, not clutter.
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".heic", ".heif", ".jxl", ".svg", ".ico", ".tga", ".dng", ".cr2", ".nef"}
)
LABEL_FILE, MANIFEST = "labels.csv", "manifest.json"


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_image(path: Path) -> bool:
    if _is_hidden(path.name):
        return False
    if path.is_file():
        return path.suffix.lower() in IMAGE_SUFFIXES or looks_like_image(path)
    # A dangling link is reported when it is read; opening a pipe or a device would hang.
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.exists()


def _refuse(error: OSError) -> None:
    raise ValueError(f"{error.filename}: cannot be listed: {error.strerror}") from error


class Paths(Sequence[Path]):
    """Kept as text, which takes a fraction of the memory."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, which: Any) -> Any:
        return Paths(self._names[which]) if isinstance(which, slice) else Path(self._names[which])


def find_images(folder: Path) -> Paths:
    """Every image at any depth, in a fixed order. Clutter is skipped and counted in a warning."""
    images: list[str] = []
    skipped: list[str] = []
    visited = {folder.resolve()}
    for parent, subfolders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        for name in sorted(subfolders):
            target = Path(parent, name).resolve()
            if _is_hidden(name) or target in visited:
                subfolders.remove(name)
                skipped.append(f"{name}/")
            else:
                visited.add(target)
        subfolders.sort()
        for name in sorted(names):
            path = Path(parent, name)
            if _is_image(path):
                images.append(str(path))
            elif name.lower() not in {LABEL_FILE, MANIFEST}:
                skipped.append(name)
    clutter = f"skipped {len(skipped)} hidden or not an image: {short_list(skipped)}"
    if not images:
        raise ValueError(f"{folder}: no images found" + (f"; {clutter}" if skipped else ""))
    if skipped:
        warn(f"{folder}: {clutter}")
    return Paths(images)
