"""The detectors and attacks in the comparison: the paper's, ours, and any that a plugin added."""

import hashlib
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.deepfool import DeepFool
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.registry import ATTACKS
from meetsafe.detection.base import Detector
from meetsafe.detection.registry import DETECTORS
from meetsafe.papers.stenhuis.scales import Scale, Setup
from meetsafe.papers.stenhuis.subjects import Subject

NEIGHBOURS = (2, 4, 8, 16, 32)
ABLATED = Setup("cifar10", "resnet50", "rce")


def source_digest(maker: Callable[..., object]) -> str:
    """A hash of the file that defines it, so that editing a plugin reruns its cells."""
    file = Path(inspect.getsourcefile(inspect.unwrap(getattr(maker, "func", maker))) or "")
    return hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()


@dataclass(frozen=True)
class Entrant:
    detector: str
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, subject: Subject) -> Detector:
        """The paper reads hidden units from the last stage; EXM chooses its own layer."""
        taps = "layer" in inspect.signature(DETECTORS[self.detector]).parameters
        layer = {"layer": subject.last_stage} if taps and self.detector != "exm" else {}
        return DETECTORS.make(self.detector, **layer, **self.options)

    def settings(self) -> dict[str, Any]:
        return {self.detector: self.options, "source": source_digest(DETECTORS[self.detector])}


def with_neighbours(detector: str, count: int) -> str:
    return detector if count == 8 else f"{detector}-k{count}"


def detectors(setup: Setup) -> dict[str, Entrant]:
    entrants = {name: Entrant(name) for name in DETECTORS}
    if setup[:2] == ABLATED[:2]:
        entrants |= {f"meetsafe-{n}": Entrant("meetsafe", {"components": n}) for n in (4, 16)}
    if setup == ABLATED:
        for signal in ("lrd", "squeezing", "whitening"):
            entrants[f"meetsafe-without-{signal}"] = Entrant("meetsafe", {"without": signal})
        for name in ("lrd", "lof"):
            for count in set(NEIGHBOURS) - {8}:
                entrants[with_neighbours(name, count)] = Entrant(name, {"neighbours": count})
    return entrants


def grey_box(
    subject: Subject, scale: Scale, usual_margin: float
) -> dict[str, tuple[Attack, Budget]]:
    """`cw-confident` fools the model by as much as it usually prefers a clean image's class."""
    budget, geometry = subject.budget, subject.classifier.geometry
    attacks: dict[str, Attack] = {
        "deepfool": DeepFool(),
        "cw": scale.cw,
        "cw-confident": replace(scale.cw, confidence=usual_margin),
        "perc-al": scale.perc_al,
        "shadow": scale.shadow,
    }
    attacks |= {name: ATTACKS.make(name) for name in ATTACKS.added}
    sign_step = Budget("linf", budget.eps / math.sqrt(math.prod(geometry.shape)), False)
    return {"fgsm": (Fgsm(), sign_step)} | {
        name: (attack, budget if "l2" in attack.norms else sign_step)
        for name, attack in attacks.items()
        if geometry.channels == 3 or not attack.needs_colour
    }
