"""Moving a model and its sentinel to the same wrong class."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from meetsafe.attacks.apgd import AutoStepper
from meetsafe.attacks.objective import Backing
from meetsafe.attacks.pursuit import (
    COARSE,
    FINE,
    USUAL,
    Hinge,
    MakeStepper,
    Rule,
    SentinelFirst,
    SparingFlats,
    pursue,
    selective,
)
from meetsafe.attacks.square import Square
from meetsafe.attacks.tally import Tally
from meetsafe.attacks.task import Task

# A class is given up if a tenth of the steps leave more than this share of the way to go.
SCOUTING, HOPELESS = 10, 0.3
# Tried in turn on a class that the sentinel can be brought to accept, each from its start: where
# the sentinel was moved, the clean image, or the nearest miss so far.
JOINT_SEARCHES: tuple[tuple[Rule, MakeStepper, str], ...] = (
    (SentinelFirst(10), USUAL, "moved"),
    (SparingFlats(SentinelFirst(3), 0.4), AutoStepper, "clean"),
    (SentinelFirst(10), COARSE, "nearest"),
    (SparingFlats(SentinelFirst(3), 0.6), COARSE, "clean"),
    (SparingFlats(SentinelFirst(10), 0.3), USUAL, "nearest"),
    (SentinelFirst(40), AutoStepper, "nearest"),
)


def likeliest_targets(task: Task, sentinel: Backing, count: int) -> list[Tensor]:
    """The task's own targets, or the wrong classes that the sentinel ranks highest, in order."""
    if task.targets is not None:
        return [task.targets]
    supports = sentinel.supports(task.clean, sentinel.classifier)
    wrong = supports.scatter(1, task.labels[:, None], -torch.inf)
    return list(wrong.topk(min(count, wrong.shape[1] - 1)).indices.unbind(1))


@dataclass(frozen=True)
class Joint:
    """Finds the classes that the sentinel alone can be moved to, then takes on the whole guard.

    Where the sentinel alone cannot be moved, nor can both, so the dear searches are spared.
    """

    steps: int
    queries: int
    targets: int
    gradients: bool

    def search(self, task: Task, sentinel: Backing) -> Tensor:
        alone, both = replace(task, objective=sentinel, clearance=0.0), Tally(task)
        queries = -(-self.queries // sentinel.passes)
        movable = torch.zeros_like(both.won)
        for targets in likeliest_targets(task, sentinel, max(1, self.targets)) * self.gradients:
            moved = self._moved(replace(alone, targets=targets), ~both.won)
            self._both(both, moved)
            movable |= moved.won
        # The classes that no gradient led to, from a random start and by random search.
        moved = Tally(alone, ~both.won & ~movable)
        if self.gradients:
            anywhere = task.budget.random_point(task.clean, task.generator)
            moved.run(self._pursuit(Hinge(), AutoStepper), anywhere)
        if self.queries:
            moved.run(lambda task, start: Square(queries).search(task))
        self._both(both, moved)
        both.hopeful = movable | moved.won
        if self.gradients:
            both.run(self._pursuit(selective, FINE))
            both.run(self._pursuit(SentinelFirst(3), FINE))
            both.task = replace(task, precise=True)
            both.run(self._pursuit(SentinelFirst(10), FINE))
        if self.queries:
            both.run(Square(queries, area=0.05).search_from)
        return both.best.images

    def _pursuit(self, rule: Rule, stepper: MakeStepper) -> partial[Tensor]:
        return partial(pursue, steps=self.steps, rule=rule, make_stepper=stepper)

    def _moved(self, alone: Task, open_images: Tensor) -> Tally:
        moved = Tally(alone, open_images)
        at_first = moved.best.merit.clone()
        scout = replace(self, steps=max(SCOUTING, self.steps // SCOUTING))
        moved.run(scout._pursuit(Hinge(), AutoStepper))
        promising = moved.best.merit > HOPELESS * at_first
        moved.run(self._pursuit(Hinge(), AutoStepper), among=promising)
        return moved

    def _both(self, both: Tally, moved: Tally) -> None:
        """Go on from where the sentinel was moved, held to the class that it was moved to."""
        rows = moved.won & ~both.won
        if not rows.any():
            return
        targets = moved.task.exact().respond(moved.best.images).logits.argmax(1)
        aimed = Tally(replace(both.task, targets=targets), rows)
        aimed.offer(moved.best.images)
        starts = {"moved": moved.best.images, "clean": both.task.clean, "nearest": None}
        for rule, stepper, start in JOINT_SEARCHES if self.gradients else ():
            aimed.run(self._pursuit(rule, stepper), starts[start])
        both.offer(aimed.best.images, rows)
