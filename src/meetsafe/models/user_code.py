"""Running a Python file that the user named.

The file becomes a submodule of this one, under a name that spells out its path. Pickle stores that
name with each of the file's classes, so another process finds the file again through `_Finder`.
"""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from meetsafe.support.feedback import first_line

# Python looks for submodules only in a module that has a `__path__`.
__path__: list[str] = []


def _spec(name: str, path: Path) -> ModuleSpec | None:
    loader = SourceFileLoader(name, str(path))
    return importlib.util.spec_from_loader(name, loader) if path.is_file() else None


class Neighbours:
    """A folder of the user's code. Unpickling it lets Python import the modules there."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.folder = state["folder"]
        _make_importable(self.folder)


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}.run"):
            return None
        file = Path(os.fsdecode(bytes.fromhex(name.rpartition("_")[2])))
        _make_importable(file.parent)
        return _spec(name, file)


sys.meta_path.append(_Finder)


@contextmanager
def imported(path: Path) -> Iterator[ModuleType]:
    """Import the file. Within the block it can import files beside it, as a script can."""
    file = path.resolve()
    # Each run has its own name, so that the classes of an earlier run can still be pickled.
    names = (f"{__name__}.run{run}_{os.fsencode(file).hex()}" for run in count())
    if (spec := _spec(next(n for n in names if n not in sys.modules), file)) is None:
        raise ValueError(f"{path}: no such Python file")
    assert spec.loader is not None
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    try:
        spec.loader.exec_module(code)
        yield code
    except Exception as error:  # The user's code can raise anything.
        raise ValueError(
            f"{path} failed with {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        sys.path.remove(str(file.parent))
