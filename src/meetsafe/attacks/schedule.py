"""The stages from which a schedule of searches is declared. `adaptive.py` has the schedules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import Tensor

from meetsafe.attacks.descent import USUAL, MakeStepper, Rule, descend
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.results import Results, Search
from meetsafe.attacks.square import Square
from meetsafe.attacks.task import Task

Start = Literal["clean", "random", "nearest", "hint"]

# A change that fools the unguarded model is tried at these scales, as a weaker one may also pass.
TRANSFER_SHARES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15)


@dataclass(frozen=True)
class State:
    """What a stage works with.

    Attributes:
        results: The wins and nearest misses so far.
        steps: The length of a gradient search. At 0, there are none.
        queries: The length of a random search. At 0, there are none.
        classes: How many wrong classes get searches of their own.
        targets: The class that each image's searches aim at for now.
        hint: Images that beat an easier part of the objective.
    """

    results: Results
    steps: int
    queries: int = 0
    classes: int = 1
    targets: Tensor | None = None
    hint: Tensor | None = None

    def follow(self, schedule: Sequence["Stage"]) -> Tensor:
        """Run the stages in order, and return each image's win or nearest miss."""
        for stage in schedule:
            if self.results.open.any():
                stage(self)
        return self.results.best.images

    def follow_from(
        self, hint: Tensor, targets: Tensor | None, among: Tensor, schedule: Sequence["Stage"]
    ) -> None:
        """Run stages of their own on some images, whose hints beat a part of the objective."""
        outer = self.results
        if (among := among & outer.open).any():
            outer.reachable |= among
            task = outer.task if targets is None else outer.task.with_goal(targets=targets)
            whole = replace(self, results=Results(task, among), targets=None, hint=hint)
            outer.offer(whole.follow(schedule), among)

    def search(self, search: Search, start: Start) -> None:
        task = self.results.task
        if start == "random":
            point = task.budget.random_point(task.clean, task.generator)
        else:
            known = {"nearest": self.results.best.images, "hint": self.hint}.get(start)
            point = task.clean if known is None else known
        self.results.run(search, point, self.targets)


Stage = Callable[[State], None]


@dataclass(frozen=True)
class Descent:
    """A gradient search, with `effort` times the usual steps but at least `fewest_steps`.

    `precision` is "low" to allow bfloat16 and "full" to forbid it. With "exact" it runs only on a
    random model whose key is known, on that model's very own draws.
    """

    rule: Rule
    stepper: MakeStepper = USUAL
    start: Start = "nearest"
    effort: float = 1.0
    fewest_steps: int = 1
    precision: Literal["low", "full", "exact"] = "low"

    def __call__(self, state: State) -> None:
        task = state.results.task
        knows_draws = task.key_known and task.objective.classifier.description.is_random
        if state.steps and (self.precision != "exact" or knows_draws):
            steps = max(self.fewest_steps, math.ceil(self.effort * state.steps))
            state.search(partial(self._search, steps), self.start)

    def _search(self, steps: int, task: Task, start: Tensor) -> Tensor:
        if self.precision != "low":
            task = task.exact() if self.precision == "exact" else task.full_precision()
        return descend(task, start, steps, self.rule, self.stepper)


@dataclass(frozen=True)
class RandomSearch:
    """The Square attack from its own start or, with `refine`, in small squares on a near miss.

    With `give_up`, it leaves an image whose progress is far too slow for the queries that are left.
    """

    refine: bool = False
    give_up: bool = False

    def __call__(self, state: State) -> None:
        if state.queries:
            state.search(partial(self._search, state.queries), "nearest")

    def _search(self, queries: int, task: Task, nearest: Tensor) -> Tensor:
        square = Square(queries, area=0.05) if self.refine else Square(queries)
        return square.search_from(task, nearest if self.refine else None, give_up=self.give_up)


def try_hint(state: State) -> None:
    state.search(lambda task, start: start, "hint")


def try_fainter_copies(state: State) -> None:
    """Try ever fainter copies of a change that fools the bare model well."""
    results, fooling = state.results, state.hint
    assert fooling is not None
    if state.steps:
        fooling, bare = fooling.clone(), results.task[results.open].unguarded()
        fooling[results.open] = Pgd(max(1, state.steps // 10)).search(bare)
    for share in TRANSFER_SHARES:
        results.offer(results.task.clean.lerp(fooling, share))


def drop_unreachable(state: State) -> None:
    state.results.open &= state.results.reachable


@dataclass(frozen=True)
class EachTarget:
    """Runs the stages once for each of the likeliest wrong classes, or for the task's own target.

    A guard's score can jump when the predicted class changes, so the nearest class is not always
    the one that passes. Classes after the first `full_effort` get half the steps.
    """

    stages: Sequence[Stage]
    full_effort: float = math.inf

    def __call__(self, state: State) -> None:
        task = state.results.task
        if not state.steps:
            return
        ranked: Sequence[Tensor | None] = [task.goal.targets]
        if task.goal.targets is None:
            judge = task.objective.robust_part or task.objective
            scores = task.against(judge).class_scores(task.clean)
            ranked = task.goal.ranked(scores, state.classes).unbind(1)
        for rank, targets in enumerate(ranked):
            steps = state.steps if rank < self.full_effort else math.ceil(state.steps / 2)
            replace(state, steps=steps, targets=targets).follow(self.stages)


@dataclass(frozen=True)
class PartFirst:
    """Attacks one part of a guard alone, and then the whole guard wherever that worked.

    An image that cannot beat the part cannot beat the whole, so it is spared the costly searches.
    After a sentinel, the later stages aim at the class that it was moved to.
    """

    part: Literal["model", "sentinel"]
    alone: Sequence[Stage]
    then: Sequence[Stage]

    def __call__(self, state: State) -> None:
        outer, task = state.results, state.results.task
        sentinel = task.objective.robust_part if self.part == "sentinel" else None
        easier = task.unguarded() if sentinel is None else task.against(sentinel)
        part = Results(easier, outer.open & ~outer.reachable)
        hint = replace(state, results=part).follow(self.alone)
        beaten, targets = part.won, None
        if easier.goal.confidence:
            beaten = beaten | easier.with_goal(confidence=0.0).confirmed(hint, part.open)
        if sentinel is not None and beaten.any():
            targets = easier.exact().respond(hint).logits.argmax(1)
        state.follow_from(hint, targets, beaten, self.then)
