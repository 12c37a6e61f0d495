"""Starting a command quickly. Most of its first seconds go to importing PyTorch and timm."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

# Three modules import all of PyTorch's compiler, which takes as long as PyTorch itself. torchvision
# wants one function that only its object detectors call. timm marks code as not to compile, and so
# does an attention module of PyTorch's that timm imports.
TORCHVISION_IMPORTER, ATTENTION = "torchvision.ops.roi_align", "torch.nn.attention.varlen"
FIRST_OF_TIMM, TIMM_MARKS = "timm.layers.activations", "timm.layers.typing"
COMPILER, HELPERS = "torch._dynamo", "torch._dynamo.utils"


class _StandIn(ModuleType):
    """Takes the place of one of the compiler's modules for one use, and then withdraws."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        _withdraw()
        if name == "disallow_in_graph":
            return lambda operator: operator
        if name == "is_compile_supported":
            return lambda *arguments: getattr(import_module(HELPERS), name)(*arguments)
        return getattr(import_module(self.__name__), name)


class _Hook:
    """Finds no module, but puts a stand-in in place just before it is needed."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if COMPILER in sys.modules:
            return
        if name == TORCHVISION_IMPORTER:
            sys.modules.setdefault(HELPERS, _StandIn(HELPERS))
        elif name == ATTENTION:
            vars(sys.modules["torch"])["_dynamo"] = _StandIn(COMPILER)
        elif name == FIRST_OF_TIMM and "nullwrap" in (marks := vars(import_module(TIMM_MARKS))):
            # `nullwrap` is timm's own decorator for a PyTorch that has no compiler.
            marks["disable_compiler"] = marks["nullwrap"]


def _withdraw() -> None:
    of_torch = getattr(sys.modules.get("torch"), "__dict__", {})
    for place, name in ((sys.modules, HELPERS), (of_torch, "_dynamo")):
        if isinstance(place.get(name), _StandIn):
            del place[name]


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
