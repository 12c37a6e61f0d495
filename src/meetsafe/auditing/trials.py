"""Which attacks an audit runs, and how hard."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from meetsafe.attacks.adaptive import Adaptive, HingeSearch
from meetsafe.attacks.apgd import Apgd
from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.ddn import Ddn
from meetsafe.attacks.deepfool import DeepFool
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.perc_al import PercAl
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.shadow import Shadow
from meetsafe.attacks.square import Square
from meetsafe.data.geometry import Geometry
from meetsafe.ops.squeezers import LEVELS

CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)
# An l-infinity budget at which any model falls to an attacker with working gradients.
OVERWHELMING = 0.25
SMALL_IMAGE_PIXELS, FEWEST_IMAGES = 64 * 64, 8

# The trials that the checks for masked gradients compare.
FGSM, PGD, APGD, SQUARE, ADAPTIVE = "fgsm", "pgd", "apgd", "square", "adaptive"
GRADIENTS_ONLY, MORE_STEPS = "adaptive without Square", "more steps"
KEY_UNKNOWN = "adaptive (key unknown)"
MORE_BUDGET, OVERWHELMING_BUDGET = "more budget", "overwhelming budget"


@dataclass(frozen=True)
class Effort:
    """`images` is for small images; large ones get a quarter. `steps` scales every search."""

    images: int
    steps: float

    def scaled(self, usual: int) -> int:
        return math.ceil(usual * self.steps)

    @property
    def adaptive(self) -> Adaptive:
        return Adaptive(self.scaled(100), self.scaled(1000))

    def count_for(self, geometry: Geometry) -> int:
        is_small = geometry.height * geometry.width <= SMALL_IMAGE_PIXELS
        return self.images if is_small else max(FEWEST_IMAGES, self.images // 4)


EFFORTS = {"quick": Effort(48, 0.3), "default": Effort(80, 1), "thorough": Effort(512, 3)}


@dataclass(frozen=True)
class Trial:
    """An attack on the guard if `aware`, else on the bare model.

    With `after`, it takes over that trial's wins and attacks only the rest. A "row" is listed in
    the report; the others feed its curve and its checks. An aware attacker also has the guard's
    key, unless `blind`.
    """

    name: str
    attack: Attack
    budget: Budget
    aware: bool = False
    role: Literal["row", "curve", "check"] = "row"
    after: str | None = None
    blind: bool = False


def trials(budget: Budget, geometry: Geometry, effort: Effort, *, keyed: bool) -> list[Trial]:
    """In running order. A `keyed` guard is also attacked without its key."""
    steps = effort.scaled

    def scaled(eps: float) -> Budget:
        return replace(budget, eps=eps).on_grid()

    # Short rounds cannot climb from the paper's first weight of 0.01.
    cw = CarliniWagner(steps(50), rounds=3, weight=0.1)
    unaware = {
        FGSM: Fgsm(),
        PGD: Pgd(steps(40)),
        APGD: Apgd(steps(50)),
        "deepfool": DeepFool(),
        "ddn": Ddn(steps(60)),
        "cw": cw,
        "perc-al": PercAl(steps(100)),
        "shadow": Shadow(steps(60)),
        SQUARE: Square(steps(500)),
    }
    adaptive, floats = effort.adaptive, replace(budget, quantised=False)
    scale = 1 if budget.norm == "linf" else math.sqrt(math.prod(geometry.shape))
    overwhelming = scaled(max(2 * budget.eps, OVERWHELMING * scale))
    planned = [
        *(
            Trial(name, attack, budget)
            for name, attack in unaware.items()
            if geometry.channels == 3 or not attack.needs_colour
        ),
        Trial("pgd (float)", unaware[PGD], floats),
        Trial("deepfool (float)", unaware["deepfool"], floats),
        Trial("cw with eq. 8", cw, budget, aware=True),
        *[Trial(KEY_UNKNOWN, adaptive, budget, aware=True, blind=True)] * keyed,
        Trial(GRADIENTS_ONLY, replace(adaptive, queries=0), budget, True, "check"),
        Trial(ADAPTIVE, replace(adaptive, gradients=False), budget, True, after=GRADIENTS_ONLY),
        Trial("adaptive (float)", replace(adaptive, queries=0), floats, True, after=ADAPTIVE),
        Trial(MORE_STEPS, HingeSearch(steps(400)), budget, True, "check", ADAPTIVE),
        Trial(
            MORE_BUDGET, HingeSearch(steps(100)), scaled(2 * budget.eps), True, "check", ADAPTIVE
        ),
        # At this budget a random start alone fools many images, and would hide useless gradients.
        Trial(OVERWHELMING_BUDGET, Pgd(20, random_start=False), overwhelming, False, "check", APGD),
    ]
    previous = None
    for smaller in dict.fromkeys(scaled(share * budget.eps) for share in CURVE_SHARES):
        if smaller.eps * LEVELS > 0.99:
            name = f"hinge PGD at {smaller}"
            planned.append(Trial(f"pgd at {smaller}", Pgd(steps(20)), smaller, role="curve"))
            planned.append(Trial(name, HingeSearch(steps(60)), smaller, True, "curve", previous))
            previous = name
    return planned
