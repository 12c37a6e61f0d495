"""The attacker who knows the guard: an ensemble that keeps each image's first win."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meetsafe.attacks.apgd import AutoStepper
from meetsafe.attacks.base import Attack
from meetsafe.attacks.joint import Joint, likeliest_targets
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.pursuit import (
    COARSE,
    FINE,
    USUAL,
    Hinge,
    MakeStepper,
    Rule,
    SentinelFirst,
    SparingFlats,
    cross_entropy,
    orthogonal,
    pursue,
    selective,
)
from meetsafe.attacks.square import Square
from meetsafe.attacks.tally import Search, Tally
from meetsafe.attacks.task import Task

# Shares of a change that fools the bare model: a fainter copy may fool it too, and pass.
TRANSFER_SHARES = (1.0, 0.7, 0.5, 0.35, 0.25, 0.15)
# Classes ranked lower than this get half the steps on the guard.
LIKELY_TARGETS = 3


def _aimed(rank: int, search: Search) -> Search:
    """The search, held to the wrong class of this rank among the clean image's logits.

    A guard's score can jump when the predicted class changes, so the nearest class is not always
    the one that passes.
    """

    def aimed(task: Task, start: Tensor) -> Tensor:
        logits = task.unguarded().respond(task.clean).logits
        others = logits.scatter(1, task.labels[:, None], -torch.inf)
        return search(replace(task, targets=others.topk(rank + 1).indices[:, rank]), start)

    return aimed


def _scaled(share: float, task: Task, start: Tensor) -> Tensor:
    return task.clean.lerp(start, share)


@dataclass(frozen=True)
class Adaptive(Attack):
    """First fools the bare model, then takes on the guard wherever that worked.

    `steps` is for each gradient search, and `queries` for each Square; each of the top `targets`
    wrong classes gets searches of its own. Without `gradients`, only Square runs. A guard with
    a sentinel gets the searches of `Joint`.
    """

    steps: int = 100
    queries: int = 1000
    targets: int = 9
    gradients: bool = True

    def search(self, task: Task) -> Tensor:
        if (sentinel := task.objective.bottleneck) is not None:
            joint = Joint(self.steps, self.queries, self.targets, self.gradients)
            return joint.search(task, sentinel)
        bare = Tally(task.unguarded())
        self._fool(bare)
        if not task.guarded:
            return bare.best.images
        fooled = replace(bare.task, confidence=0.0).confirmed(bare.best.images, ~bare.won)
        tally = Tally(task, hopeful=bare.won | fooled)
        self._transfer(tally, bare.best.images)
        if self.gradients:
            self._evade(tally, bare.best.images)
        if self.queries:
            tally.run(Square(self.queries, area=0.05).search_from)
        return tally.best.images

    def _pursuit(self, rule: Rule, stepper: MakeStepper, **changes: Any) -> Search:
        def search(task: Task, start: Tensor) -> Tensor:
            return pursue(replace(task, **changes), start, self.steps, rule, stepper)

        return search

    def _ranks(self, task: Task) -> range:
        wrong_classes = task.objective.classifier.classes.count - 1
        return range(min(self.targets, wrong_classes) if task.targets is None else 0)

    def _fool(self, bare: Tally) -> None:
        task = bare.task
        if self.gradients:
            anywhere = partial(task.budget.random_point, task.clean, task.generator)
            bare.run(self._pursuit(cross_entropy, AutoStepper), anywhere())
            for rank in self._ranks(task):
                bare.run(_aimed(rank, self._pursuit(Hinge(), AutoStepper)), anywhere())
            self._polish(bare, USUAL)
        if self.queries:
            bare.run(lambda task, start: Square(self.queries).search(task))

    def _transfer(self, tally: Tally, fooling: Tensor) -> None:
        tally.run(partial(_scaled, 1.0), fooling)
        if self.gradients and (rows := tally.hopeful & ~tally.won).any():
            fooling = fooling.clone()
            fooling[rows] = Pgd(max(1, self.steps // 10)).search(tally.task[rows].unguarded())
        for share in TRANSFER_SHARES:
            tally.run(partial(_scaled, share), fooling)

    def _evade(self, tally: Tally, fooling: Tensor) -> None:
        clean = tally.task.clean
        tally.run(self._pursuit(Hinge(), USUAL), clean)
        tally.run(self._pursuit(selective, USUAL), clean)
        tally.run(self._pursuit(Hinge(5), FINE))
        tally.run(self._pursuit(SparingFlats(), USUAL), clean)
        for rank in self._ranks(tally.task):
            effort = self if rank < LIKELY_TARGETS else replace(self, steps=-(-self.steps // 2))
            for rule in (Hinge(2), SparingFlats()):
                tally.run(_aimed(rank, effort._pursuit(rule, USUAL)), clean)
        tally.run(self._pursuit(SparingFlats(), FINE))
        tally.run(self._pursuit(orthogonal, USUAL), fooling)
        tally.run(self._pursuit(Hinge(0.2), COARSE), fooling)
        tally.run(self._pursuit(Hinge(), AutoStepper))
        self._polish(tally, FINE)

    def _polish(self, tally: Tally, stepper: MakeStepper) -> None:
        """Near misses, without bfloat16's noise; and for a random model, on its very own draws."""
        tally.run(self._pursuit(Hinge(), stepper, precise=True))
        if tally.task.key_known and tally.task.objective.classifier.is_random:
            tally.run(self._pursuit(Hinge(), stepper, copies=None))


@dataclass(frozen=True)
class HingeSearch(Attack):
    """The ensemble's first search on a guard, and a short one that spares flat regions."""

    steps: int = 100

    def search(self, task: Task) -> Tensor:
        if (sentinel := task.objective.bottleneck) is not None:
            task = replace(task, targets=likeliest_targets(task, sentinel, 1)[0])
        tally = Tally(task)
        rule: Rule = Hinge() if sentinel is None else SentinelFirst(10)
        search = partial(pursue, make_stepper=USUAL)
        tally.run(partial(search, steps=self.steps, rule=rule), task.clean)
        tally.run(partial(search, steps=-(-self.steps // 3), rule=SparingFlats(rule)), task.clean)
        return tally.best.images
