"""The keys under which the rows of a data set hold their image and their label."""

from collections.abc import Collection, Sequence
from typing import Any

from meetsafe.data.folders import IMAGE_SUFFIXES

# The first of these that a row has is used.
IMAGE_KEYS = ("image", "images", "img", "pixel_values")
LABEL_KEYS = ("label", "labels", "fine_label", "cls")


def image_key(keys: Collection[Any]) -> Any:
    """Return the image's key, or None. WebDataset's keys are file suffixes, such as "jpg"."""
    by_suffix = (key for key in keys if f".{key}".lower() in IMAGE_SUFFIXES)
    return next((key for key in IMAGE_KEYS if key in keys), None) or next(by_suffix, None)


def label_key(keys: Collection[Any], known: Sequence[str] = LABEL_KEYS) -> str | None:
    return next((key for key in known if key in keys), None)


def class_column(keys: Collection[Any], class_labels: Collection[str]) -> str | None:
    """Return the label's key, or else the only column of Hugging Face's `ClassLabel` type."""
    return label_key(keys) or (next(iter(class_labels)) if len(class_labels) == 1 else None)
