"""The attacker who knows the guard: a schedule of searches that keeps each image's first win."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from meetsafe.attacks.apgd import AutoStepper
from meetsafe.attacks.base import Attack
from meetsafe.attacks.descent import (
    COARSE,
    FINE,
    USUAL,
    Hinge,
    SkipFlatRegions,
    cross_entropy,
    orthogonal,
    selective,
)
from meetsafe.attacks.halving import SuccessiveHalving
from meetsafe.attacks.holding import HoldingStepper
from meetsafe.attacks.objective import Objective
from meetsafe.attacks.results import Results
from meetsafe.attacks.schedule import (
    Descent,
    EachTarget,
    PartFirst,
    RandomSearch,
    Stage,
    Start,
    State,
    drop_unreachable,
    try_fainter_copies,
    try_hint,
)
from meetsafe.attacks.task import Task

Schedule = tuple[Stage, ...]

BARE_MODEL: Schedule = (
    Descent(cross_entropy, AutoStepper, "random"),
    EachTarget([Descent(Hinge(), AutoStepper, "random")]),
    Descent(Hinge(), precision="full"),
    Descent(Hinge(), precision="exact"),
    RandomSearch(),
)

_PAST_THE_DETECTOR: Schedule = (
    try_hint,
    try_fainter_copies,
    Descent(Hinge(), USUAL, "clean"),
    Descent(selective, USUAL, "clean"),
    Descent(Hinge(5), FINE),
    Descent(SkipFlatRegions(), USUAL, "clean"),
    EachTarget(
        [Descent(Hinge(2), USUAL, "clean"), Descent(SkipFlatRegions(), USUAL, "clean")],
        full_effort=3,
    ),
    Descent(SkipFlatRegions(), FINE),
    Descent(orthogonal, USUAL, "hint"),
    Descent(Hinge(0.2), COARSE, "hint"),
    Descent(Hinge(), AutoStepper),
    Descent(Hinge(), FINE, precision="full"),
    Descent(Hinge(), FINE, precision="exact"),
    RandomSearch(refine=True),
)
GUARD: Schedule = (PartFirst("model", BARE_MODEL, _PAST_THE_DETECTOR),)


def _holding(step_size: float, effort: float, start: Start = "hint", **options: Any) -> Descent:
    # `HoldingStepper` takes the robust sentinels' gradient itself, so the rule leaves them out.
    stepper = partial(HoldingStepper, step_size=step_size)
    return Descent(Hinge(1, -1), stepper, start, effort, fewest_steps=10, **options)


# Large steps move other networks soonest, but only small ones keep the noise signal quiet.
_QUICKLY: Schedule = (_holding(0.3, effort=0.15), _holding(0.07, effort=0.5))
_THOROUGHLY: Schedule = (
    _holding(1.0, effort=1),
    Descent(Hinge(1, 40), COARSE, "hint", effort=0.5),
    _holding(0.03, effort=0.5),
    Descent(SkipFlatRegions(Hinge(1, 3), 0.4), AutoStepper, "clean", effort=0.5),
    Descent(SkipFlatRegions(Hinge(1, 3), 0.6), COARSE, "clean", effort=0.5),
    Descent(SkipFlatRegions(Hinge(1, 10), 0.3), USUAL, effort=0.5),
)
GUARD_WITH_ROBUST_SENTINEL: Schedule = (
    SuccessiveHalving(_QUICKLY, _THOROUGHLY),
    # This finds the classes that no gradient led to.
    PartFirst("sentinel", [RandomSearch(give_up=True)], (try_hint, *_QUICKLY, *_THOROUGHLY)),
    drop_unreachable,
    Descent(Hinge(1, 10), USUAL, effort=0.5),
    _holding(0.1, effort=0.5, start="nearest", precision="full"),
    RandomSearch(refine=True, give_up=True),
)

SHORT: Schedule = (
    Descent(Hinge(1, 10), USUAL, "clean"),
    Descent(SkipFlatRegions(Hinge(1, 10)), USUAL, "clean", effort=1 / 3),
)


def _robust_part(task: Task) -> Objective | None:
    """Return the robust sentinels, unless the goal has a class that is never flagged."""
    return task.objective.robust_part if task.is_watched else None


@dataclass(frozen=True)
class Adaptive(Attack):
    """The attack of someone who has the whole guard: many searches, of which any one may win.

    Each search lowers a hinge loss, `(0.1 - margin)+ + weight * sum((alarm + 0.05)+)`, over the
    model's logit margin and all of the guard's alarms. The schedule first beats the bare model, or
    the robust sentinels if there are any, and then takes on the whole guard wherever that worked.
    It follows the advice of [Tramèr et al. (2020)](https://arxiv.org/abs/2002.08347).

    Attributes:
        steps: The usual length of a gradient search. The others are in proportion to it.
        queries: The length of each random search, which is the Square attack.
        targets: How many of the likeliest wrong classes get searches of their own.
        gradients: If false, only the random searches run.
    """

    needs_gradients = False

    steps: int = 100
    queries: int = 1000
    targets: int = 9
    gradients: bool = True

    def search(self, task: Task) -> Tensor:
        schedule, queries = GUARD if task.guarded else BARE_MODEL, self.queries
        if (sentinel := _robust_part(task)) is not None:
            schedule, queries = GUARD_WITH_ROBUST_SENTINEL, math.ceil(queries / sentinel.passes)
        state = State(Results(task), self.steps * self.gradients, queries, self.targets)
        return state.follow(schedule)


@dataclass(frozen=True)
class HingeSearch(Attack):
    """Two searches from `Adaptive`'s schedule, for an audit's other budgets and its checks."""

    steps: int = 100

    def search(self, task: Task) -> Tensor:
        schedule = SHORT if _robust_part(task) is None else (EachTarget(SHORT),)
        return State(Results(task), self.steps).follow(schedule)
