"""Which attacks an audit runs, and how hard."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Literal

from meetsafe.attacks.adaptive import Adaptive, HingeSearch
from meetsafe.attacks.apgd import Apgd
from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.channels import Channel, Jpeg, Resize
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.ddn import Ddn
from meetsafe.attacks.deepfool import DeepFool
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.field.augmented import Augmented, Coarse, Diverse, Smooth
from meetsafe.attacks.field.colour import Colour
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.field.corruption import Corruption
from meetsafe.attacks.field.patch import Patch, UniversalPatch
from meetsafe.attacks.field.sparse import Sparse
from meetsafe.attacks.field.spatial import Spatial
from meetsafe.attacks.field.transfer import Transfer
from meetsafe.attacks.field.universal import Universal
from meetsafe.attacks.perc_al import PercAl
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.shadow import Shadow
from meetsafe.attacks.square import Square
from meetsafe.data.geometry import Geometry
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.model import Model
from meetsafe.ops.squeezers import LEVELS

CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)
# An l-infinity budget at which any model falls to an attacker with working gradients.
OVERWHELMING = 0.25
SMALL_IMAGE_PIXELS, FEWEST_IMAGES = 64 * 64, 8
# The sparse attack may change 100 pixels of a photo, and a number in proportion to other sides.
SPARSE_PIXELS_PER_SIDE = 100 / 224

# The names of the trials that the checks and the report refer to.
FGSM, PGD, APGD, SQUARE, ADAPTIVE = "fgsm", "pgd", "apgd", "square", "adaptive"
GRADIENTS_ONLY, MORE_STEPS = "adaptive without Square", "more steps"
KEY_UNKNOWN, AUGMENTED, TRANSFER = "adaptive (key unknown)", "augmented", "transfer"
MORE_BUDGET, OVERWHELMING_BUDGET = "more budget", "overwhelming budget"


@dataclass(frozen=True)
class Effort:
    """How much work an audit does.

    Attributes:
        images: How many small images to attack. A quarter as many large ones are attacked.
        steps: The factor by which the length of every search is multiplied.
    """

    images: int
    steps: float

    def scaled(self, usual: int) -> int:
        return math.ceil(usual * self.steps)

    @property
    def adaptive(self) -> Adaptive:
        return Adaptive(self.scaled(100), self.scaled(1000))

    @property
    def cw(self) -> CarliniWagner:
        # Short rounds cannot climb from the paper's first weight of 0.01.
        return CarliniWagner(self.scaled(50), rounds=3, weight=0.1)

    def count_for(self, geometry: Geometry) -> int:
        is_small = geometry.height * geometry.width <= SMALL_IMAGE_PIXELS
        return self.images if is_small else max(FEWEST_IMAGES, self.images // 4)


EFFORTS = {"quick": Effort(48, 0.3), "default": Effort(80, 1), "thorough": Effort(512, 3)}


@dataclass(frozen=True)
class Trial:
    """One attack with its budget, as the audit runs it on every image.

    Attributes:
        name: Its name in the report.
        attack: The search.
        budget: How far it may move an image. It is unbounded if the attack has its own budget.
        knows_guard: Whether the search is on the guard, and not on the bare model.
        role: A "row" is listed in the report. The others feed only its curve or its checks.
        after: An earlier trial whose wins this one keeps, so that it attacks only the rest.
        knows_key: Whether a search on the guard meets the random draws that will judge it.
        channel: If given, there is no new search. The images of the trial `after` are sent
            through this channel.
    """

    name: str
    attack: Attack
    budget: Budget
    knows_guard: bool = False
    role: Literal["row", "curve", "check"] = "row"
    after: str | None = None
    knows_key: bool = True
    channel: Channel | None = None

    @property
    def own_budget(self) -> str | None:
        """The attack's own budget in words, or None if it has an eps."""
        return self.attack.describe() if isinstance(self.attack, OwnBudget) else None

    def settings(self) -> dict[str, Any]:
        """Return everything that decides the trial's result, as JSON values."""
        options = dict(vars(self.attack))
        if isinstance(source := options.get("source"), Model):
            options["source"] = fingerprint(source.module), source.mean, source.std, source.takes
        # JSON has no infinity, so the budget is given as text.
        return {"name": self.name, "attack": options, "budget": repr(self.budget)}


def plan_trials(
    budget: Budget, geometry: Geometry, effort: Effort, source: Model | None, *, keyed: bool
) -> list[Trial]:
    """Return an audit's trials in running order.

    Args:
        budget: The audit's budget.
        geometry: The model's input.
        effort: How long the searches are.
        source: The model on which to make the transferred attack, if there is one.
        keyed: Whether the guard draws random numbers. It is then attacked without its key too.
    """
    planned = [
        *_unaware(budget, geometry, effort, source),
        *_aware(budget, effort, keyed),
        *_at_other_budgets(budget, geometry, effort),
        *_with_own_budgets(budget.norm, geometry, effort),
    ]
    return [trial for trial in planned if geometry.channels == 3 or not trial.attack.needs_colour]


def _unaware(
    budget: Budget, geometry: Geometry, effort: Effort, source: Model | None
) -> Iterator[Trial]:
    steps = effort.scaled
    attacks = {
        FGSM: Fgsm(),
        PGD: Pgd(steps(40)),
        APGD: Apgd(steps(50)),
        "deepfool": DeepFool(),
        "ddn": Ddn(steps(60)),
        "cw": effort.cw,
        "perc-al": PercAl(steps(100)),
        "shadow": Shadow(steps(60)),
        SQUARE: Square(steps(500)),
        "diverse": Diverse(steps(20)),
        "smooth": Smooth(steps(20)),
        AUGMENTED: Augmented(steps(20)),
        "coarse": Coarse(steps(20)),
        "universal": Universal(steps(100)),
    }
    if source is not None:
        attacks[TRANSFER] = Transfer(steps(20), source=source)
    for name, attack in attacks.items():
        yield Trial(name, attack, budget)
    channels: dict[str, Channel] = {"jpeg:75": Jpeg(75)} if geometry.channels in {1, 3} else {}
    channels["resize:1"] = Resize(1)
    for name, (text, channel) in product([PGD, AUGMENTED], channels.items()):
        yield Trial(f"{name} ({text})", attacks[name], budget, after=name, channel=channel)
    for name in (PGD, "deepfool"):
        yield Trial(f"{name} (float)", attacks[name], replace(budget, quantised=False))


def _aware(budget: Budget, effort: Effort, keyed: bool) -> Iterator[Trial]:
    aware, floats = partial(Trial, knows_guard=True), replace(budget, quantised=False)
    gradients = replace(effort.adaptive, queries=0)
    yield aware("cw with eq. 8", effort.cw, budget)
    if keyed:
        yield aware(KEY_UNKNOWN, effort.adaptive, budget, knows_key=False)
    yield aware(GRADIENTS_ONLY, gradients, budget, role="check")
    yield aware(ADAPTIVE, replace(effort.adaptive, gradients=False), budget, after=GRADIENTS_ONLY)
    yield aware("adaptive (float)", gradients, floats, after=ADAPTIVE)
    yield aware(MORE_STEPS, HingeSearch(effort.scaled(400)), budget, role="check", after=ADAPTIVE)


def _at_other_budgets(budget: Budget, geometry: Geometry, effort: Effort) -> Iterator[Trial]:
    def at(eps: float) -> Budget:
        return replace(budget, eps=eps).on_grid()

    steps = effort.scaled
    yield Trial(MORE_BUDGET, HingeSearch(steps(100)), at(2 * budget.eps), True, "check", ADAPTIVE)
    scale = 1 if budget.norm == "linf" else math.sqrt(math.prod(geometry.shape))
    huge = at(max(2 * budget.eps, OVERWHELMING * scale))
    # At this budget a random start alone fools many images, and would hide useless gradients.
    yield Trial(OVERWHELMING_BUDGET, Pgd(20, random_start=False), huge, role="check", after=APGD)
    previous = None
    for smaller in dict.fromkeys(at(share * budget.eps) for share in CURVE_SHARES):
        if smaller.eps * LEVELS > 0.99:
            name = f"hinge PGD at {smaller}"
            yield Trial(f"pgd at {smaller}", Pgd(steps(20)), smaller, role="curve")
            yield Trial(f"augmented at {smaller}", Augmented(steps(20)), smaller, role="curve")
            yield Trial(name, HingeSearch(steps(60)), smaller, True, "curve", previous)
            previous = name


def _with_own_budgets(norm: str, geometry: Geometry, effort: Effort) -> Iterator[Trial]:
    steps, pixels, unbounded = effort.scaled, geometry.height * geometry.width, Budget(norm)
    if Patch.area * pixels >= 1:
        yield Trial("patch", Patch(steps=steps(40)), unbounded)
        yield Trial("universal-patch", UniversalPatch(steps=steps(200)), unbounded)
    changed = math.ceil(SPARSE_PIXELS_PER_SIDE * math.sqrt(pixels))
    yield Trial("sparse", Sparse(changed, steps(20)), unbounded)
    yield Trial("spatial", Spatial(tries=steps(12)), unbounded)
    yield Trial("colour", Colour(tries=steps(12)), unbounded)
    yield Trial("corruption", Corruption(), unbounded)
