"""The detectors and attacks in the comparison: the paper's, ours, and any that a plugin added."""

import math
from collections.abc import Collection
from dataclasses import replace

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.deepfool import DeepFool
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.registry import ATTACKS
from meetsafe.comparing.cells import Method
from meetsafe.comparing.entrants import Entrant
from meetsafe.data.geometry import Geometry
from meetsafe.detection.registry import DETECTORS
from meetsafe.papers.stenhuis.scales import Scale, Setup

NEIGHBOURS = (2, 4, 8, 16, 32)
SCORES = ("lrd", "squeezing", "whitening")
ABLATED = Setup("cifar10", "resnet50", "rce")


def with_neighbours(detector: str, count: int) -> str:
    return detector if count == 8 else f"{detector}-k{count}"


def entrants(setup: Setup, last_stage: str, among: Collection[str] | None) -> list[Entrant]:
    """List the detectors, or only those `among` these, with the variants that the paper tries."""

    def entrant(name: str, detector: str, **options: object) -> Entrant:
        # The paper reads hidden units from the last stage; EXM chooses its own layer.
        if "layer" in DETECTORS.options(detector) and detector != "exm":
            options["layer"] = last_stage
        return Entrant(name, detector, options)

    found = [entrant(name, name) for name in DETECTORS]
    if setup[:2] == ABLATED[:2]:
        found += [entrant(f"meetsafe-{n}", "meetsafe", components=n) for n in (4, 16)]
    if setup == ABLATED:
        found += [entrant(f"meetsafe-without-{s}", "meetsafe", without=s) for s in SCORES]
        found += [
            entrant(with_neighbours(name, k), name, neighbours=k)
            for name in ("lrd", "lof")
            for k in NEIGHBOURS
            if k != 8
        ]
    return [each for each in found if among is None or each.detector in among]


def grey_box(
    scale: Scale, budget: Budget, geometry: Geometry, usual_margin: float
) -> dict[str, Method]:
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
    return {"fgsm": Method(Fgsm(), sign_step)} | {
        name: Method(attack, budget if "l2" in attack.norms else sign_step)
        for name, attack in attacks.items()
        if geometry.channels == 3 or not attack.needs_colour
    }
