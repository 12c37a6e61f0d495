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
from meetsafe.data.geometry import Geometry
from meetsafe.detection.base import Detector
from meetsafe.detection.registry import DETECTORS
from meetsafe.papers.stenhuis.scales import Scale, Setup

NEIGHBOURS = (2, 4, 8, 16, 32)
ABLATED = Setup("cifar10", "resnet50", "rce")


def source_digest(maker: Callable[..., object]) -> str:
    """Hash the file that defines a detector or attack, so that editing it reruns its cells."""
    file = Path(inspect.getsourcefile(inspect.unwrap(getattr(maker, "func", maker))) or "")
    return hashlib.sha256(file.read_bytes() if file.is_file() else b"").hexdigest()


@dataclass(frozen=True)
class DetectorConfig:
    """A registered detector's name, and its options."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, last_stage: str) -> Detector:
        """The paper reads hidden units from the last stage; EXM chooses its own layer."""
        taps = "layer" in inspect.signature(DETECTORS[self.name]).parameters
        layer = {"layer": last_stage} if taps and self.name != "exm" else {}
        return DETECTORS.make(self.name, **layer, **self.options)

    def settings(self) -> dict[str, Any]:
        return {self.name: self.options, "source": source_digest(DETECTORS[self.name])}


def with_neighbours(detector: str, count: int) -> str:
    return detector if count == 8 else f"{detector}-k{count}"


def detectors(setup: Setup) -> dict[str, DetectorConfig]:
    configs = {name: DetectorConfig(name) for name in DETECTORS}
    if setup[:2] == ABLATED[:2]:
        configs |= {f"meetsafe-{n}": DetectorConfig("meetsafe", {"components": n}) for n in (4, 16)}
    if setup == ABLATED:
        for signal in ("lrd", "squeezing", "whitening"):
            configs[f"meetsafe-without-{signal}"] = DetectorConfig("meetsafe", {"without": signal})
        for name in ("lrd", "lof"):
            for count in set(NEIGHBOURS) - {8}:
                configs[with_neighbours(name, count)] = DetectorConfig(name, {"neighbours": count})
    return configs


def grey_box(
    scale: Scale, budget: Budget, geometry: Geometry, usual_margin: float
) -> dict[str, tuple[Attack, Budget]]:
    """List the attacks on the bare model. `cw-confident` aims for a clean image's usual margin."""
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
