"""Images in lists and data sets, each alone or in a pair or a dictionary with its label."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from meetsafe.data.arrays import as_batch, as_tensor
from meetsafe.data.columns import IMAGE_KEYS, image_key, label_key
from meetsafe.data.decode import Encoded
from meetsafe.data.folders import IMAGE_SUFFIXES
from meetsafe.data.sources.base import Source
from meetsafe.support.feedback import first_line, short_list

Bytes = bytes | bytearray | memoryview


def split_item(item: Any) -> tuple[Any, Any]:
    """Return the image and the label, if any, in what a Dataset or a DataLoader gives."""
    if isinstance(item, Mapping):
        if (key := image_key(item)) is None:
            keys = ", ".join([*IMAGE_KEYS, "jpg", "png"])
            raise ValueError(f"expected one of the keys {keys}, got {short_list(item)}")
        image, label = item[key], item.get(label_key(item))
    elif isinstance(item, tuple | list) and item:
        image, label = item[0], item[1] if len(item) > 1 else None
    else:
        return item, None
    return image, label.decode(errors="replace").strip() if isinstance(label, bytes) else label


def is_file_object(value: Any) -> bool:
    return callable(getattr(value, "read", None))


def _is_file(value: Any) -> bool:
    return isinstance(value, Bytes | Mapping) or is_file_object(value)


def is_one_image(value: Any) -> bool:
    if isinstance(value, str | os.PathLike):
        return Path(value).suffix.lower() in IMAGE_SUFFIXES
    is_file = isinstance(value, Bytes | Image.Image) or is_file_object(value)
    return is_file or getattr(value, "ndim", 0) == 3


class ItemSource(Source):
    """A list or a map-style Dataset."""

    def __init__(
        self, items: Any, channels: int | None, class_names: Sequence[str] | None = None
    ) -> None:
        self.items, self.channels, self._class_names = items, channels, class_names
        # Unlike a Dataset, a list gives a row without decoding it.
        self._is_list = isinstance(items, list | tuple)
        self.holds_files = self._is_list and _is_file(split_item(items[0])[0])
        # The content of file objects that cannot be read twice.
        self._drained: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self.items)

    def image(self, row: int) -> Encoded | Tensor:
        image = split_item(self.items[row])[0]
        if isinstance(image, Mapping):
            # Hugging Face keeps an image as its bytes or its path.
            image = image.get("path") if image.get("bytes") is None else image["bytes"]
        if isinstance(image, Image.Image):
            return image
        if isinstance(image, str | os.PathLike):
            return Path(image)
        if isinstance(image, Bytes):
            return bytes(image)
        if is_file_object(image):
            return self._content(row, image)
        if not isinstance(image, Tensor | np.ndarray):
            raise ValueError(f"expected an image, got {type(image).__name__}")
        batch = as_batch(image[None] if image.ndim == 3 else image, self.channels)
        if len(batch) != 1:
            raise ValueError(f"expected one image, got a batch shaped {tuple(image.shape)}")
        return as_tensor(batch[0])

    def _content(self, row: int, file: Any) -> bytes:
        """Read a file object from its start, and leave its position as it was."""
        if row in self._drained:
            return self._drained[row]
        # FastAPI's uploads are read asynchronously, but the file inside them is not.
        file = file.file if is_file_object(getattr(file, "file", None)) else file
        if isinstance(file, io.TextIOBase):
            raise ValueError("the file is open as text; open it with the mode 'rb'")
        try:
            if not (hasattr(file, "seekable") and file.seekable()):
                return self._drained.setdefault(row, bytes(file.read()))
            position = file.tell()
            file.seek(0)
            content = bytes(file.read())
            file.seek(position)
        except (OSError, TypeError) as error:
            raise ValueError(f"cannot be read: {first_line(error)}") from error
        return content

    def name(self, row: int) -> str | None:
        item = self.items[row] if self._is_list else None
        if isinstance(item, Mapping):
            name = item.get("__key__")
        elif is_file_object(image := split_item(item)[0]):
            name = getattr(image, "filename", None) or getattr(image, "name", None)
        else:
            name = os.fspath(image) if isinstance(image, str | os.PathLike) else None
        return name if name and isinstance(name, str) else None

    def labels(self) -> list[Any] | None:
        if split_item(self.items[0])[1] is None:
            return None
        return [split_item(self.items[row])[1] for row in range(len(self))]

    def class_names(self) -> Sequence[str] | None:
        return self._class_names
