"""Scan rows as a table, JSON lines or CSV, written as they arrive."""

import csv
import json
from collections.abc import Callable
from typing import Any, TextIO

from meetsafe.support.escaping import csv_cell, printable

Row = dict[str, Any]
Writer = Callable[[Row], object]

COLUMNS = (
    *("file", "label", "class_name", "flagged", "p_value", "score", "signal", "error"),
    *("sentinel_label", "sentinel_class_name", "seen", "frames", "frame", "frame_labels"),
)
TABLE = "{:<8} {:>8}  {:<14} {:<24} {}"
# The table points out a picture of which the model saw less than this share.
LITTLE_SEEN = 0.5


def _remarks(row: Row) -> str:
    remarks = []
    if "frames" in row:
        labels = csv_cell(row["frame_labels"])
        remarks.append(f"{row['frames']} frames, worst {row['frame']}, labels {labels}")
    if row.get("seen", 1) < LITTLE_SEEN:
        remarks.append(f"only {row['seen'] * 100:.2g}% seen")
    return f" ({'; '.join(remarks)})" if remarks else ""


def _table(stream: TextIO) -> Writer:
    print(TABLE.format("VERDICT", "P-VALUE", "SIGNAL", "LABEL", "FILE"), file=stream)

    def write(row: Row) -> None:
        if "error" in row:
            cells = "ERROR", "", "", "", f"{row['file']}: {row['error']}"
        else:
            label = f"{row['label']} {row.get('class_name', '')}"[:24]
            verdict = "FLAGGED" if row["flagged"] else "ok"
            file = row["file"] + _remarks(row)
            cells = verdict, f"{row['p_value']:.4f}", row["signal"] or "", label, file
        print(printable(TABLE.format(*cells)), file=stream)

    return write


def _jsonl(stream: TextIO) -> Writer:
    return lambda row: print(json.dumps(row, allow_nan=False), file=stream)


def _csv(stream: TextIO) -> Writer:
    writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
    writer.writeheader()
    return lambda row: writer.writerow({name: csv_cell(value) for name, value in row.items()})


WRITERS = {"table": _table, "jsonl": _jsonl, "csv": _csv}
