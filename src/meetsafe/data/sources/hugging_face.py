"""Hugging Face's data sets. The `datasets` library is not imported, only recognised."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from meetsafe.data.columns import class_column, image_key
from meetsafe.data.sources.items import ItemSource


def is_hugging_face(images: Any) -> bool:
    """Whether this is a data set whose rows are as its features say, with no transform on top."""
    if not (hasattr(images, "cast_column") and isinstance(getattr(images, "features", 0), Mapping)):
        return False
    is_transformed = getattr(images, "format", {}).get("type") == "custom"
    return not is_transformed and _image_column(images.features) is not None


def _of_type(features: Mapping[str, Any], kind: str) -> list[str]:
    return [key for key, feature in features.items() if type(feature).__name__ == kind]


def _image_column(features: Mapping[str, Any]) -> str | None:
    columns = _of_type(features, "Image")
    return image_key(features) or (columns[0] if len(columns) == 1 else None)


def _columns(data: Any) -> tuple[Any, str | None, Sequence[str] | None]:
    """Return the column of images, the column of labels if any, and the names of the classes."""
    label = class_column(data.features, _of_type(data.features, "ClassLabel"))
    return _image_column(data.features), label, getattr(data.features.get(label), "names", None)


def _undecoded(data: Any, column: str) -> Any:
    """Make the data set give image files as they are, so that they are decoded as any others."""
    if column not in _of_type(data.features, "Image"):
        return data
    return data.with_format(None).cast_column(column, type(data.features[column])(decode=False))


def streamed_rows(data: Any) -> tuple[Iterator[dict[str, Any]], Sequence[str] | None]:
    """Return the rows of a streamed data set under the usual keys, and the names of its classes."""
    image, label, names = _columns(data)
    rows = _undecoded(data, image)
    return ({"image": row[image], "label": row.get(label)} for row in rows), names


class HuggingFaceSource(ItemSource):
    """A data set that can be indexed."""

    def __init__(self, data: Any, channels: int | None) -> None:
        image, self._label, names = _columns(data)
        images = _undecoded(data.select_columns(image), image)
        renamed = images if image == "image" else images.rename_column(image, "image")
        super().__init__(renamed, channels, names)
        self._data, self.holds_files = data, image in _of_type(data.features, "Image")

    def labels(self) -> list[Any] | None:
        return None if self._label is None else list(self._data.with_format(None)[self._label])
