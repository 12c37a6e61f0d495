"""Flag adversarial images at a false-alarm rate you pick, and find out what the guard is worth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meetsafe.support.feedback import MeetSafeWarning

if TYPE_CHECKING:
    from meetsafe import bayes
    from meetsafe.api import (
        AttackResult,
        Guard,
        Report,
        Verdict,
        attack,
        audit,
        export,
        fit,
        harden,
        load,
    )

__version__ = "0.1.0"
__all__ = [
    "AttackResult",
    "Guard",
    "MeetSafeWarning",
    "Report",
    "Verdict",
    "attack",
    "audit",
    "bayes",
    "export",
    "fit",
    "harden",
    "load",
]


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `meetsafe --help` should not wait for it.
    if name == "bayes":
        return import_module("meetsafe.bayes")
    if name in __all__:
        return getattr(import_module("meetsafe.api"), name)
    raise AttributeError(f"module 'meetsafe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
