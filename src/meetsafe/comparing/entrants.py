"""The detectors in a comparison."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meetsafe.detection.registry import DETECTORS

# A detector's name, alone or with its options.
DetectorChoice = str | tuple[str, Mapping[str, Any]]


def source_digest(maker: Callable[..., object]) -> str:
    """Hash the file that defines a detector or attack, so that editing it reruns its cells."""
    try:
        file = inspect.getsourcefile(inspect.unwrap(getattr(maker, "func", maker)))
        content = Path(file or "").read_bytes()
    except (TypeError, OSError):  # It was defined in a notebook or at a prompt.
        content = b""
    return hashlib.sha256(content).hexdigest()


@dataclass(frozen=True)
class Entrant:
    """A registered detector with its options, and its name in the results."""

    name: str
    detector: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def settings(self) -> dict[str, Any]:
        """Return what decides its results. The options are hashed, as one may be a secret key."""
        options = hashlib.sha256(repr(sorted(self.options.items())).encode()).hexdigest()
        return {self.detector: options, "source": source_digest(DETECTORS[self.detector])}


def entrants_from(choices: Iterable[DetectorChoice] | None) -> list[Entrant]:
    """Check a user's choice of detectors. None means every one, including those of plugins."""
    entrants: dict[str, Entrant] = {}
    for choice in DETECTORS if choices is None else [choices] if type(choices) is str else choices:
        match choice:
            case str(detector):
                options: Mapping[str, Any] = {}
                DETECTORS.options(detector)
            case (str(detector), Mapping() as options):
                DETECTORS.make(detector, **options)
            case _:
                raise ValueError(
                    "each of detectors must be a name, or a name with its options such as "
                    f"('meetsafe', {{'components': 16}}); got {choice!r}"
                )
        shown = (option if option == "key" else f"{option}={v}" for option, v in options.items())
        if (name := ":".join([detector, *shown])) in entrants:
            raise ValueError(f"detectors lists {name!r} twice; remove one")
        entrants[name] = Entrant(name, detector, options)
    if not entrants:
        raise ValueError(f"detectors is empty; choose from {', '.join(DETECTORS)}")
    return list(entrants.values())
