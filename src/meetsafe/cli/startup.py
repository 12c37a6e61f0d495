"""Starting a command quickly. Most of its first seconds go to importing PyTorch and timm."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# Two modules import all of PyTorch's compiler, which takes as long as PyTorch itself. torchvision
# wants one function that only its object detectors call, and timm marks code as not to compile.
TORCHVISION_IMPORTER, TIMM_IMPORTER = "torchvision.ops.roi_align", "timm.models.naflexvit"
COMPILER, FUNCTION = "torch._dynamo.utils", "is_compile_supported"


class _StandIn(ModuleType):
    """Takes the place of the compiler's module for one import, and then withdraws."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        if name == FUNCTION:
            return lambda *arguments: getattr(import_module(COMPILER), name)(*arguments)
        return getattr(import_module(COMPILER), name)


class _Hook:
    """Finds no module, but puts a stand-in in place just before it is needed."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == TORCHVISION_IMPORTER:
            sys.modules.setdefault(COMPILER, _StandIn(COMPILER))
        # `nullwrap` is timm's own decorator for a PyTorch that has no compiler.
        unmarked = getattr(sys.modules.get("timm.layers.typing"), "nullwrap", None)
        if name == TIMM_IMPORTER and unmarked and COMPILER not in sys.modules:
            vars(sys.modules["timm.layers"])["disable_compiler"] = unmarked


def _withdraw() -> None:
    if isinstance(sys.modules.get(COMPILER), _StandIn):
        del sys.modules[COMPILER]


@contextmanager
def quick_imports() -> Iterator[None]:
    """Put off garbage collection and PyTorch's compiler while libraries and models are loaded."""
    hook, was_collecting = _Hook(), gc.isenabled()
    sys.meta_path.insert(0, hook)
    gc.disable()
    try:
        yield
    finally:
        sys.meta_path.remove(hook)
        _withdraw()
        # This moves all that was loaded to the oldest generation, without examining it.
        gc.freeze()
        gc.unfreeze()
        if was_collecting:
            gc.enable()
