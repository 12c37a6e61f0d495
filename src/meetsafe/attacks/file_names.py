"""The names under which attacked images are saved."""

import hashlib
import os
import re
import unicodedata
from collections import Counter
from pathlib import Path
from urllib.parse import quote

from meetsafe.data.sources import FileSource, Source

MAX_NAME_BYTES = 255
# Control characters, line breaks, undecodable bytes and backslashes do not survive in labels.csv.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\\]")


def _safe(stem: str, suffix: str = "") -> str:
    """Write unsafe characters as %XX. If the name is too long, a hash replaces its end."""
    encoded = UNSAFE.sub(lambda found: quote(os.fsencode(found[0])), stem).encode()
    if len(encoded) + len(suffix) > MAX_NAME_BYTES:
        suffix = f"-{hashlib.sha256(encoded).hexdigest()[:8]}{suffix}"
    return encoded[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix


def _key(name: Path) -> str:
    """Names with the same key are the same file on some systems."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def output_names(source: Source, suffix: str) -> list[Path]:
    """Return each image's relative name with the new suffix. Clashing names keep the old too."""
    if not isinstance(source, FileSource):
        return [Path(f"{row:0{len(str(len(source)))}}{suffix}") for row in range(len(source))]
    folder = source.folder
    old = [path.relative_to(folder) if folder else Path(path.name) for path in source.paths]
    names = [Path(*map(_safe, name.parent.parts), _safe(name.stem, suffix)) for name in old]
    wanted = Counter(map(_key, names))
    taken = {_key(parent) for name in names for parent in name.parents}
    # Files whose names need no change choose first.
    for row in sorted(range(len(names)), key=lambda row: names[row] != old[row]):
        name = names[row]
        if old[row].suffix != suffix and wanted[_key(name)] > 1:
            name = name.with_name(_safe(old[row].name, suffix))
        while _key(name) in taken:
            name = name.with_name(_safe(name.name, suffix))
        taken.add(_key(name))
        names[row] = name
    return names
