"""Reading the tensors of a `torch.save` file that also holds objects, without making the objects.

Every class and function that the pickle names is replaced with an inert placeholder, including
PyTorch's own. So nothing is imported or called, and the tensors are then read from the archive.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor


class _Placeholder(dict[Any, Any]):
    """Stands for any object. It keeps its arguments and its items, and ignores everything else."""

    origin = ""
    arguments: tuple[Any, ...]
    # An object may be a key.
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, /, *arguments: Any, **options: Any) -> Self:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def _ignore(self, /, *arguments: Any, **options: Any) -> None:
        pass

    __init__ = __setstate__ = append = extend = add = _ignore

    def __call__(self, /, *arguments: Any) -> Any:
        return _Placeholder()


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":
            # This is how a nested class is named, and instances can be made only of a class.
            return lambda *arguments: self.find_class("", "")
        return type("Placeholder", (_Placeholder,), {"origin": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        return pid


def tensors_in(path: Path, depth: int) -> Any:
    """Return the file's mappings down to this depth, with their tensors and None for the rest."""
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].partition("/")[0]

        def restored(value: Any, depth: int) -> Any:
            origin = value.origin if isinstance(value, _Placeholder) else ""
            if origin == "torch._utils._rebuild_parameter":
                return restored(value.arguments[0], depth)
            if origin == "torch._utils._rebuild_tensor_v2":
                (_, kind, key, *_), offset, shape, strides = value.arguments[:4]
                flat = _flat(archive.read(f"{root}/data/{key}"), kind.origin.rpartition(".")[2])
                view = flat.as_strided(shape, strides, offset)
                # Many small tensors may be views of one large storage.
                return view.clone() if view.numel() < len(flat) else view
            if isinstance(value, dict) and depth > 0:
                return {k: restored(v, depth - 1) for k, v in value.items() if isinstance(k, str)}
            return None

        with archive.open(f"{root}/data.pkl") as file:
            return restored(_InertUnpickler(file, encoding="utf-8").load(), depth)


def _flat(content: bytes, storage_class: str) -> Tensor:
    dtype = torch.serialization.StorageType(storage_class).dtype
    if not content:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(content), dtype=dtype)
