"""Which attacks an audit runs, how hard, and on how many images."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from numbers import Real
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
from meetsafe.guard.measuring import SMALL_PIXELS
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.model import Model
from meetsafe.ops.squeezers import LEVELS
from meetsafe.support.registry import check_choice

CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)
# An l-infinity budget at which any model falls to an attacker with working gradients.
OVERWHELMING = 0.25
# The sparse attack may change 100 pixels of a photo, and a number in proportion to other sides.
SPARSE_PIXELS_PER_SIDE = 100 / 224
# The audit finds out what these multiples of the alarm rate would buy, up to the highest rate.
RATE_FACTORS, HIGHEST_RATE = (2, 4), 0.5
EVERY_IMAGE = sys.maxsize

# The attackers, from the weakest to the strongest. Each one has the wins of those before it.
UNAWARE, OWN_COPY, KEYLESS, INFORMED = ATTACKERS = (
    "unaware",
    "own_copy",
    "key_unknown",
    "worst_case",
)

# The names of the trials that the checks and the report refer to.
FGSM, PGD, APGD, SQUARE, ADAPTIVE = "fgsm", "pgd", "apgd", "square", "adaptive"
GRADIENTS_ONLY, MORE_STEPS = "adaptive without Square", "more steps"
KEY_UNKNOWN, AUGMENTED, TRANSFER = "adaptive (key unknown)", "augmented", "transfer"
ON_COPY, MORE_BUDGET, OVERWHELMING_BUDGET = "own copy", "more budget", "overwhelming budget"


@dataclass(frozen=True)
class Effort:
    """How much work an audit does.

    Attributes:
        images: How many small images to attack, if each gets every attack. A quarter as many
            large ones are attacked.
        steps: The factor by which the length of every search is multiplied.
        reach: An audit attacks this many times as many images, since most get only a few attacks.
    """

    images: int
    steps: float
    reach: int = 1

    @staticmethod
    def of(effort: str | float) -> "Effort":
        """Return the effort of this name, or the default one with this factor on its steps."""
        if isinstance(effort, str):
            check_choice("effort", effort, EFFORTS)
            return EFFORTS[effort]
        if not isinstance(effort, Real) or not 0 < float(effort) < math.inf:
            raise ValueError(f"effort must be a name or a number above 0, not {effort!r}")
        return replace(EFFORTS["default"], steps=float(effort))

    def scaled(self, usual: float) -> int:
        return math.ceil(usual * self.steps)

    @property
    def adaptive(self) -> Adaptive:
        return Adaptive(self.scaled(Adaptive.steps), self.scaled(Adaptive.queries))

    @property
    def cw(self) -> CarliniWagner:
        # Short rounds cannot climb from the paper's first weight of 0.01.
        return CarliniWagner(self.scaled(50), rounds=3, weight=0.1)

    def count_for(self, geometry: Geometry) -> int:
        return self.images if is_small(geometry) else max(8, self.images // 4)

    def sample_for(self, geometry: Geometry) -> int:
        """Return the size of a round. The first round is the sample for the table of attacks."""
        return max(32 if is_small(geometry) else 8, self.reach * self.count_for(geometry) // 8)


EFFORTS = {"quick": Effort(48, 0.3, 2), "default": Effort(80, 1, 5), "thorough": Effort(512, 3, 3)}


def is_small(geometry: Geometry) -> bool:
    return geometry.height * geometry.width <= SMALL_PIXELS


def higher_rates(rate: float) -> list[float]:
    return [factor * rate for factor in RATE_FACTORS if factor * rate <= HIGHEST_RATE]


@dataclass(frozen=True)
class Trial:
    """One attack with its budget, and the images that the audit runs it on.

    Attributes:
        name: Its name in the report.
        attack: The search.
        budget: How far it may move an image. It is unbounded if the attack has its own budget.
        sample: It runs on this many images from the start, whatever other attacks did to them.
        attacker: Who could run it. That decides whether it searches on the bare model, on the
            attacker's own guard or on the real one.
        role: A "row" is listed in the report. The others feed its curve, checks or advice.
        decides: Whether it also runs on every later image that still stands against its attacker.
        after: An earlier trial whose wins this one keeps, so that it attacks only the rest.
        retests: Attack only the images that the trial `after` won, and keep none of its wins.
        channel: If given, there is no new search. The images of the trial `after` are sent
            through this channel.
        alarm_rate: If given, the guard is attacked and judges at this rate.
    """

    name: str
    attack: Attack
    budget: Budget
    sample: int
    attacker: str = UNAWARE
    role: Literal["row", "curve", "check", "rate"] = "row"
    decides: bool = False
    after: str | None = None
    retests: bool = False
    channel: Channel | None = None
    alarm_rate: float | None = None

    @property
    def knows_guard(self) -> bool:
        return self.attacker in {KEYLESS, INFORMED}

    def is_open_to(self, attacker: str) -> bool:
        """Whether this attacker could run the trial."""
        return ATTACKERS.index(self.attacker) <= ATTACKERS.index(attacker)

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


@dataclass(frozen=True)
class Plan:
    """What decides an audit's trials.

    Attributes:
        scorer: The guard's rule.
        budget: The audit's budget.
        effort: How long the searches are.
        source: The model on which to make the transferred attack, if there is one.
        keyed: Whether the guard draws random numbers. It is then attacked without its key too.
        copied: Whether there is a guard that the attacker fitted.
        gradients: Whether the model gives gradients.
    """

    scorer: Scorer
    budget: Budget
    effort: Effort
    source: Model | None
    keyed: bool
    copied: bool
    gradients: bool

    @property
    def geometry(self) -> Geometry:
        return self.scorer.classifier.geometry

    @property
    def sample(self) -> int:
        return self.effort.sample_for(self.geometry)

    @property
    def adaptive(self) -> Adaptive:
        return replace(self.effort.adaptive, gradients=self.gradients)

    def trials(self) -> list[Trial]:
        """Return the trials. Those that decide come first, and the least needed ones last."""
        planned = [*self._deciding(), *self._with_own_budgets()]
        if self.gradients:
            planned += [*self._checks(), *self._table(), *self._curve()]
        if self.scorer.robust_sentinels:
            planned += self._at_higher_rates()
        has_colour = self.geometry.channels == 3
        return [trial for trial in planned if has_colour or not trial.attack.needs_colour]

    def _steps(self, usual: int) -> int:
        """Return the steps of a search that decides nothing. Large images need fewer."""
        return self.effort.scaled(usual if is_small(self.geometry) else usual / 2)

    def _part(self, share: float) -> int:
        """Return the sample of a dear attack. On large images it is this share of the usual one."""
        return self.sample if is_small(self.geometry) else int(share * self.sample)

    def _on_guard(self, steps: int) -> Attack:
        """Return a gradient search on the guard. A robust sentinel lets most images be spared."""
        return Adaptive(steps, queries=0) if self.scorer.robust_sentinels else HingeSearch(steps)

    def _at(self, eps: float) -> Budget:
        return replace(self.budget, eps=eps).on_grid()

    def _deciding(self) -> Iterator[Trial]:
        steps, deciding = self.effort.scaled(20), partial(Trial, budget=self.budget, decides=True)
        cheap: dict[str, Attack] = {SQUARE: Square(self.effort.scaled(500))}
        if self.gradients:
            cheap = {FGSM: Fgsm(), PGD: Pgd(steps), AUGMENTED: Augmented(steps)}
            cheap["coarse"] = Coarse(steps)
        if self.source is not None:
            cheap[TRANSFER] = Transfer(steps, source=self.source)
        for name, attack in cheap.items():
            yield deciding(name, attack, sample=EVERY_IMAGE)
        channels: dict[str, Channel] = {"resize:1": Resize(1)}
        if self.geometry.channels in {1, 3}:
            channels = {"jpeg:75": Jpeg(75), **channels}
        sent = [PGD, AUGMENTED] if self.gradients else list(cheap)
        for name, (text, channel) in product(sent, channels.items()):
            yield deciding(
                f"{name} ({text})", cheap[name], sample=EVERY_IMAGE, after=name, channel=channel
            )
        if self.copied:
            # A robust sentinel catches most of these however well they pass the other alarms.
            steps = self.effort.scaled(50 if self.scorer.robust_sentinels else 100)
            search = HingeSearch(steps) if self.gradients else cheap[SQUARE]
            yield deciding(ON_COPY, search, sample=self.sample, attacker=OWN_COPY)
        if self.keyed:
            yield deciding(KEY_UNKNOWN, self.adaptive, sample=self.sample, attacker=KEYLESS)
        yield deciding(ADAPTIVE, self.adaptive, sample=2 * self.sample, attacker=INFORMED)

    def _with_own_budgets(self) -> Iterator[Trial]:
        steps, pixels = self._steps, self.geometry.height * self.geometry.width
        beyond = partial(Trial, budget=Budget(self.budget.norm), sample=self.sample)
        if self.gradients and Patch.area * pixels >= 1:
            yield beyond("patch", Patch(steps=steps(40)))
            yield beyond("universal-patch", UniversalPatch(steps=steps(200)))
        if self.gradients:
            changed = math.ceil(SPARSE_PIXELS_PER_SIDE * math.sqrt(pixels))
            yield beyond("sparse", Sparse(changed, self.effort.scaled(20)))
        yield beyond("spatial", Spatial(tries=self.effort.scaled(12)))
        yield beyond("colour", Colour(tries=self.effort.scaled(12)))
        yield beyond("corruption", Corruption())

    def _checks(self) -> Iterator[Trial]:
        eps, steps = self.budget.eps, self.effort.adaptive.steps
        check = partial(Trial, sample=self.sample, attacker=INFORMED, role="check", after=ADAPTIVE)
        gradients = replace(self.adaptive, queries=0)
        yield check(GRADIENTS_ONLY, gradients, self.budget, retests=True)
        yield check(MORE_BUDGET, self._on_guard(self._steps(100)), self._at(2 * eps))
        yield check(MORE_STEPS, self._on_guard(4 * steps), self.budget, sample=self._part(2 / 3))
        scale = 1 if self.budget.norm == "linf" else math.sqrt(math.prod(self.geometry.shape))
        huge = self._at(max(2 * eps, OVERWHELMING * scale))
        # At this budget a random start alone fools many images, and would hide useless gradients.
        search = Pgd(20, random_start=False)
        yield check(OVERWHELMING_BUDGET, search, huge, attacker=UNAWARE, after=PGD)

    def _table(self) -> Iterator[Trial]:
        """Yield the other attacks within the budget, the cheaper ones first."""
        steps, usual = self._steps, self.effort.scaled(20)
        floats = replace(self.budget, quantised=False)
        row = partial(Trial, budget=self.budget, sample=self.sample)
        dear = partial(row, sample=self._part(1 / 3))
        cw = replace(self.effort.cw, steps=steps(50))
        yield row("diverse", Diverse(usual))
        yield row("smooth", Smooth(usual))
        yield row(APGD, Apgd(steps(50)))
        yield row("deepfool", DeepFool())
        yield row("ddn", Ddn(steps(60)))
        yield row("universal", Universal(steps(100)))
        yield dear("shadow", Shadow(steps(60)))
        yield dear("perc-al", PercAl(steps(100)))
        yield dear("cw", cw)
        yield dear(SQUARE, Square(steps(500)))
        yield dear(f"{PGD} (float)", Pgd(usual), budget=floats)
        yield dear("deepfool (float)", DeepFool(), budget=floats)
        yield dear("cw with eq. 8", cw, attacker=INFORMED)
        search = replace(self.adaptive, queries=0)
        yield dear("adaptive (float)", search, budget=floats, attacker=INFORMED, after=ADAPTIVE)

    def _curve(self) -> Iterator[Trial]:
        point, previous = partial(Trial, sample=self._part(2 / 3), role="curve"), None
        for smaller in dict.fromkeys(self._at(share * self.budget.eps) for share in CURVE_SHARES):
            if smaller.eps * LEVELS > 0.99:
                yield point(f"pgd at {smaller}", Pgd(self._steps(20)), smaller)
                yield point(f"augmented at {smaller}", Augmented(self._steps(20)), smaller)
                name, search = f"adaptive at {smaller}", self._on_guard(self._steps(50))
                yield point(name, search, smaller, attacker=INFORMED, after=previous)
                previous = name

    def _at_higher_rates(self) -> Iterator[Trial]:
        previous = ADAPTIVE
        for rate in higher_rates(self.scorer.calibration.rate):
            name, given = f"adaptive at a rate of {rate}", (self.budget, 2 * self.sample, INFORMED)
            yield Trial(
                name, self.adaptive, *given, "rate", after=previous, retests=True, alarm_rate=rate
            )
            previous = name
