"""Flag adversarial images at a false-alarm rate you pick, and find out what the guard is worth."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meetsafe.support.feedback import MeetSafeWarning

if TYPE_CHECKING:
    from meetsafe import bayes
    from meetsafe.api.attacking import attack
    from meetsafe.api.auditing import audit
    from meetsafe.api.comparing import compare
    from meetsafe.api.guarding import export, fit, load
    from meetsafe.api.hardening import harden
    from meetsafe.attacks.base import AttackResult
    from meetsafe.auditing.report.snapshot import Report
    from meetsafe.comparing.result import Comparison
    from meetsafe.guard.core import Guard
    from meetsafe.guard.verdict import Verdict

__version__ = "0.1.0"
__all__ = [
    "AttackResult",
    "Comparison",
    "Guard",
    "MeetSafeWarning",
    "Report",
    "Verdict",
    "attack",
    "audit",
    "bayes",
    "compare",
    "export",
    "fit",
    "harden",
    "load",
]
_MODULES = {
    "api.attacking": ("attack",),
    "api.auditing": ("audit",),
    "api.comparing": ("compare",),
    "api.guarding": ("export", "fit", "load"),
    "api.hardening": ("harden",),
    "attacks.base": ("AttackResult",),
    "auditing.report.snapshot": ("Report",),
    "comparing.result": ("Comparison",),
    "guard.core": ("Guard",),
    "guard.verdict": ("Verdict",),
}


def __getattr__(name: str) -> Any:
    # PyTorch takes seconds to import, and `meetsafe --help` should not wait for it.
    if name == "bayes":
        return import_module("meetsafe.bayes")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"meetsafe.{module}"), name)
    raise AttributeError(f"module 'meetsafe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
