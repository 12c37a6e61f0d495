"""Running a Python file that the user named."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from meetsafe.support.feedback import first_line


@contextmanager
def imported(path: Path) -> Iterator[ModuleType]:
    """The file as a module. Within the block it can import its neighbours, as a script can."""
    spec = importlib.util.spec_from_file_location(f"user_code_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ValueError(f"{path}: no such Python file")
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, folder := str(path.resolve().parent))
    try:
        spec.loader.exec_module(code)
        yield code
    except Exception as error:  # The user's code can raise anything.
        raise ValueError(
            f"{path} failed with {type(error).__name__}: {first_line(error)}"
        ) from error
    finally:
        sys.path.remove(folder)
