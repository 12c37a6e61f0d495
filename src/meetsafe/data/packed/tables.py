"""Reading the rows of a parquet or Arrow file, such as Hugging Face's data sets are kept in."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meetsafe.data.columns import class_column, image_key, label_key
from meetsafe.data.packed.member import MEBIBYTE, Allowance, Member, size_problem
from meetsafe.support.feedback import needing_extra, short_list

with needing_extra("parquet"):
    import pyarrow as pa
    from pyarrow import parquet

BATCH_ROWS = 16
# What a row counts for beside its image, so that a bomb of empty rows is refused too.
ROW_BYTES = 512
TABLE_LABEL_KEYS = ("target", "class_id", "class", "category")


def table_members(path: Path) -> Iterator[Member]:
    """Yield each row's image, label and class names. Other columns are not read from parquet."""
    allowance, row, unpacked = Allowance(path), 0, 0
    with path.open("rb") as file:
        schema, batches = _parquet(file, allowance) if _is_parquet(path) else _arrow(file)
        image, label, names = _columns(schema)
        for batch in batches([image] if label is None else [image, label]):
            for cells in batch.to_pylist():
                content = cells[image]["bytes"] if isinstance(cells[image], dict) else cells[image]
                size = len(content or b"")
                allowance.check(unpacked := unpacked + size + ROW_BYTES)
                # A path is not followed, because it could name any file on this machine.
                content = "the row holds no image's bytes" if content is None else content
                content = size_problem(size) or content
                yield Member(f"{path}[{row}]", "", size, content, cells.get(label), names)
                row += 1


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _parquet(file: Any, allowance: Allowance) -> tuple[Any, Any]:
    table = parquet.ParquetFile(file, buffer_size=MEBIBYTE, pre_buffer=False)
    groups = range(table.num_row_groups)
    stated = sum(table.metadata.row_group(group).total_byte_size for group in groups)
    allowance.check(stated + ROW_BYTES * table.metadata.num_rows)

    def batches(columns: list[str]) -> Iterator[Any]:
        # One reader for all the groups would keep each one's buffers until the end.
        for group in groups:
            yield from table.iter_batches(BATCH_ROWS, [group], columns, use_threads=False)

    return table.schema_arrow, batches


def _arrow(file: Any) -> tuple[Any, Any]:
    reader = pa.ipc.open_stream(file)

    def batches(columns: list[str]) -> Iterator[Any]:
        for batch in reader:
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.select(columns).slice(start, BATCH_ROWS)

    return reader.schema, batches


def _columns(schema: Any) -> tuple[str, str | None, list[str] | None]:
    """Return the column of images, the column of labels if any, and the names of the classes."""
    binary = [field.name for field in schema if _holds_bytes(field.type)]
    if (image := image_key(binary) or (binary[0] if len(binary) == 1 else None)) is None:
        raise ValueError(
            f"found no column of image files among {short_list(schema.names)}; it must hold their "
            "bytes and be named 'image'"
        )
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    names = {
        key: each["names"]
        for key, each in features.items()
        if isinstance(each, dict) and each.get("_type") == "ClassLabel"
    }
    scalars = [field.name for field in schema if not pa.types.is_nested(field.type)]
    label = class_column(scalars, names) or label_key(scalars, TABLE_LABEL_KEYS)
    return image, label, names.get(label)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())
