"""Reading `labels.csv` as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path

from meetsafe.support.feedback import short_list

SEPARATORS = ",;\t|"
# Headings without their spaces, dashes and underscores. An earlier group wins over a later one, so
# `id` names the file only if no other column does.
FILE_HEADINGS = (
    {"file"},
    {"filename", "path", "image"},
    {"filepath", "imagepath", "imgpath", "imagename", "imgname", "imagefile", "img"},
    {"imageid", "imgid", "fileid"},
    {"id"},
)
LABEL_HEADINGS = (
    {"label"},
    {"labels", "class"},
    {"target"},
    {"classid", "labelid"},
    {"category", "classname"},
    {"categoryid"},
)
# A spreadsheet turns the ID 007 into 7 or 7.0.
NUMBERED = re.compile(r"(?<![^/])'?0*([0-9]+)([.,]0+)?$")


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _column(cells: Sequence[str], headings: Sequence[set[str]]) -> list[int]:
    """Return the columns whose headings are in the first group that has any."""
    names = [re.sub(r"[\s_-]", "", cell.casefold()) for cell in cells]
    groups = ([i for i, name in enumerate(names) if name in group] for group in headings)
    return next(filter(None, groups), [])


def _entries(path: Path, content: bytes | None) -> list[tuple[int, str, str]]:
    """Return the line number, file and label of each row under the header."""
    try:
        text = (path.read_bytes() if content is None else content).decode("utf-8-sig")
        for separator in SEPARATORS:
            # Line ends are left to the reader, because a quoted name may hold one.
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            for header in rows:
                files, labels = _column(header, FILE_HEADINGS), _column(header, LABEL_HEADINGS)
                if files and labels:
                    if len(same := max(files, labels, key=len)) > 1:
                        clashing = short_list(header[column] for column in same)
                        raise ValueError(f"{path}: the columns {clashing} clash")
                    file, label = files[0], labels[0]
                    padded = (row + [""] * len(header) for row in rows if row != header)
                    return [(reader.line_num, row[file], row[label]) for row in padded]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (csv.Error, OSError) as error:
        raise ValueError(f"{path}: cannot be read: {error}") from error
    raise ValueError(f"{path}: found no header row with the columns 'file' and 'label'")


def _tails(name: str) -> list[str]:
    """Return the name, and then the name without one more of its leading folders each time."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _as_number(name: str) -> str:
    return NUMBERED.sub(r"\1", name.casefold())


def _matched(names: set[str], written: dict[str, str], key: Callable[[str], str]) -> dict[str, str]:
    """Return the label of each image whose rows fit no other image, and agree.

    A row may lack the image's extension or leading folders, or have more leading folders. Names
    are compared by their `key`.
    """
    spellings = {
        name: dict.fromkeys([key(name), key(re.sub(r"\.[^./]*$", "", name))]) for name in names
    }
    whole = Counter(chain(*spellings.values()))
    endings = Counter(tail for each in whole.elements() for tail in _tails(each))
    rows: dict[str, set[str]] = {}
    longer_rows: dict[str, set[str]] = {}
    for file in written.keys() - names:
        rows.setdefault(key(file), set()).add(written[file])
        # Only the longest ending that is an image's name counts.
        if tail := next((tail for tail in _tails(key(file)) if tail in whole), None):
            longer_rows.setdefault(tail, set()).add(written[file])
    matched = {}
    for name, forms in spellings.items():
        found = [each.get(f) for each in (rows, longer_rows) for f in forms if whole[f] == 1]
        found += [rows.get(tail) for f in forms for tail in _tails(f) if endings[tail] == 1]
        if len(labels := next(filter(None, found), ())) == 1:
            matched[name] = min(labels)
    return matched


def read_label_file(path: Path, images: Sequence[Path], content: bytes | None = None) -> list[str]:
    """Return each image's label as written. File names are relative to the label file's folder."""
    written: dict[str, str] = {}
    for line, file, label in _entries(path, content):
        if file and label and written.setdefault(_file_key(file), label) != label:
            raise ValueError(f"{path}, line {line}: a second, different label for {file}")
    names = [_file_key(image.relative_to(path.parent).as_posix()) for image in images]
    labels = written
    for key in (str, str.casefold, _as_number):
        if not labels.keys() >= set(names):
            labels = _matched(set(names), written, key) | labels
    if missing := [name for name in names if name not in labels]:
        raise ValueError(
            f"{path}: no label for {short_list(missing)}; give each a row that fits no other image"
        )
    return [labels[name] for name in names]
