"""Reading `labels.csv` as spreadsheets save it."""

import csv
import io
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from meetsafe.support.feedback import short_list

SEPARATORS = ",;\t|"
FILE_HEADINGS = {"file", "filename", "file name", "file_name", "path", "image"}
LABEL_HEADINGS = {"label", "labels", "class"}


def _file_key(name: str) -> str:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def _column(cells: Sequence[str], headings: set[str], path: Path) -> int | None:
    """Find the column with one of these headings. `file` and `label` win over their synonyms."""
    names = [cell.casefold() for cell in cells]
    found = [i for i, name in enumerate(names) if name in headings & {"file", "label"}]
    found = found or [i for i, name in enumerate(names) if name in headings]
    if len(found) > 1:
        raise ValueError(f"{path}: the columns {short_list(cells[i] for i in found)} clash")
    return found[0] if found else None


def _entries(path: Path) -> list[tuple[int, str, str]]:
    """Return the line number, file and label of each row under the header."""
    try:
        text = path.read_bytes().decode("utf-8-sig")
        for separator in SEPARATORS:
            # Line ends are left to the reader, because a quoted name may hold one.
            lines = io.StringIO(text, newline="")
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            rows = ([cell.strip() for cell in row] for row in reader)
            for header in rows:
                file = _column(header, FILE_HEADINGS, path)
                label = _column(header, LABEL_HEADINGS, path)
                if file is not None and label is not None:
                    padded = (row + [""] * len(header) for row in rows if row != header)
                    return [(reader.line_num, row[file], row[label]) for row in padded]
    except UnicodeDecodeError:
        raise ValueError(f"{path}: not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (csv.Error, OSError) as error:
        raise ValueError(f"{path}: cannot be read: {error}") from error
    raise ValueError(f"{path}: found no header row with the columns 'file' and 'label'")


def read_label_file(path: Path, images: Sequence[Path]) -> list[str]:
    """Return each image's label as written. File names are relative to the label file's folder."""
    exact: dict[str, str] = {}
    caseless: dict[str, set[str]] = {}
    for line, file, label in _entries(path):
        if file and label:
            if exact.setdefault(_file_key(file), label) != label:
                raise ValueError(f"{path}, line {line}: a second, different label for {file}")
            caseless.setdefault(_file_key(file).casefold(), set()).add(label)

    def label_of(name: str) -> str | None:
        candidates = caseless.get(name.casefold(), set())
        return exact.get(name) or (next(iter(candidates)) if len(candidates) == 1 else None)

    names = [_file_key(image.relative_to(path.parent).as_posix()) for image in images]
    labels = [label_of(name) for name in names]
    if missing := [name for name, label in zip(names, labels, strict=True) if label is None]:
        raise ValueError(f"{path}: no label for {short_list(missing)}; add a row for each")
    return [label for label in labels if label is not None]
