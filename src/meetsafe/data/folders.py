"""Finding the images in a folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

from meetsafe.data.clutter import is_clutter
from meetsafe.data.opening import looks_like_image
from meetsafe.support.feedback import short_list, warn

# A file with one of these suffixes is meant as an image, so it is an error if it cannot be read.
IMAGE_SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif", ".jp2"}
    | {".ppm", ".pgm", ".heic", ".heif", ".jxl", ".svg", ".ico", ".tga", ".dng", ".cr2", ".nef"}
)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
TABLE_SUFFIXES = (".parquet", ".arrow")
LABEL_FILE, MANIFEST = "labels.csv", "manifest.json"
# These are skipped without a warning. Hugging Face saves the last two beside a data set.
EXPECTED_FILES = {LABEL_FILE, MANIFEST, "dataset_info.json", "state.json"}
# Folders in which macOS archives and Synology drives keep metadata and thumbnails.
SYSTEM_FOLDERS = {"__MACOSX", "@eaDir"}


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_example(path: PurePath, content: Callable[[], Path | bytes]) -> bool:
    """Whether the file belongs in a data set: it is visible, and an image by name or content."""
    if is_hidden(path.name):
        return False
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        file = content()
    except ValueError:
        return False
    is_there = isinstance(file, bytes) or file.is_file()
    return is_there and looks_like_image(file) and not is_clutter(file)


def may_be_image(path: PurePath, content: Callable[[], Path | bytes]) -> bool:
    """Whether a scan must report the file. `content` is called only if the name leaves a doubt."""
    # macOS names a file's metadata after the file, suffix included.
    named_so = path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("._")
    try:
        return named_so or not is_clutter(content())
    except ValueError:
        return True


def _is_special(path: Path) -> bool:
    """Whether it is a pipe, a socket or a device. Opening one could hang."""
    return os.path.exists(path) and not path.is_file()  # noqa: PTH110 (it never raises)


class Paths(Sequence[Path]):
    """A list of paths that is stored as strings, which take far less memory."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, which: Any) -> Any:
        return Paths(self._names[which]) if isinstance(which, slice) else Path(self._names[which])


def find_images(folder: Path, *, untrusted: bool = False) -> Paths:
    """List the images in all subfolders, in a fixed order, and warn of any skipped files.

    If there are no images, the archives and tables are listed instead, as the shards of a data set.

    Args:
        folder: Where to look.
        untrusted: List everything that is not known to be something else, as a scan must. By
            default the folder is a data set, whose hidden files are copies and thumbnails.

    Raises:
        ValueError: If there are no images, or part of a data set cannot be listed.
    """
    images: list[str] = []
    skipped: list[str] = []
    shards: list[Path] = []
    wanted = may_be_image if untrusted else is_example

    def unlisted(error: OSError) -> None:
        if not untrusted:
            raise ValueError(f"{error.filename}: cannot be listed: {error.strerror}") from error
        images.append(error.filename)  # Reading it fails too, which gives it an error row.

    visited = {folder.resolve()}
    for parent, subfolders, names in os.walk(folder, onerror=unlisted, followlinks=True):
        for name in sorted(subfolders):
            target = Path(parent, name).resolve()
            if (is_hidden(name) and not untrusted) or target in visited:
                subfolders.remove(name)
                skipped.append(f"{name}/")
            else:
                visited.add(target)
        subfolders.sort()
        for name in sorted(names):
            path = Path(parent, name)
            if _is_special(path):
                skipped.append(name)
            elif wanted(path, path.absolute):
                images.append(str(path))
            elif name.lower().endswith(ARCHIVE_SUFFIXES + TABLE_SUFFIXES) and not is_hidden(name):
                shards.append(path)
            else:
                skipped.append(name)
    if images:
        skipped += [path.name for path in shards]
    note_skipped(folder, len(images or shards), skipped, untrusted=untrusted)
    return Paths(images or list(map(str, shards)))


def note_skipped(place: Path, found: int, skipped: list[str], *, untrusted: bool) -> None:
    """Warn of the files that were skipped in a folder or an archive. Finding none is an error."""
    skipped = [name for name in skipped if name.lower() not in EXPECTED_FILES]
    why = "not an image" if untrusted else "hidden or not an image"
    clutter = f"skipped {len(skipped)} {why}: {short_list(skipped)}"
    if not found:
        raise ValueError(f"{place}: no images found" + (f"; {clutter}" if skipped else ""))
    if skipped:
        warn(f"{place}: {clutter}")
