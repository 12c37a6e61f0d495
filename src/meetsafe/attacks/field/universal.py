"""One change for every image."""

import heapq
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.field.common import (
    MOMENTUM,
    Prepared,
    added,
    ascend_change,
    gradient_through,
    normalised,
)
from meetsafe.attacks.task import Task

# An image that is fooled by this logit margin stops pulling, which leaves room for the others.
ENOUGH_MARGIN = 2.0


@dataclass(frozen=True)
class Learned(Attack):
    """An attack that learns one thing from a sample of a call's images, and applies it to all.

    Args:
        steps: How many gradient steps to take.
        step_size: Each step's share of the budget.
        batch: How many images each step sees.
        sample: The most images to learn from. They are drawn at random from the whole call.
    """

    steps: int = 200
    step_size: float = 0.1
    batch: int = 8
    sample: int = 256

    @abstractmethod
    def learn(self, pool: Task, batches: Iterator[Task]) -> Callable[[Task], Tensor]:
        """Learn from `steps` batches of the pool, and return what attacks any later batch."""

    def prepared(self, tasks: Iterable[Task]) -> Attack:
        singles = (task[row] for task in tasks for row in task.goal.possible.nonzero())
        drawn = heapq.nlargest(
            self.sample, singles, key=lambda one: float(torch.rand((), generator=one.generator))
        )
        if not drawn:
            return self
        pool = _joined(
            drawn, like=_joined(drawn[: self.batch], like=drawn[0]).as_known_to_attacker()
        )
        order = torch.rand(self.steps, len(pool), generator=pool.generator).argsort(1)
        batches = (pool[rows] for rows in order[:, : self.batch].to(pool.clean.device))
        return Prepared(self.learn(pool, batches))

    def search(self, task: Task) -> Tensor:
        return self.prepared([task]).search(task)


def _joined(tasks: list[Task], like: Task) -> Task:
    targets = [task.goal.targets for task in tasks if task.goal.targets is not None]
    labels = torch.cat([task.goal.labels for task in tasks])
    return replace(
        like,
        clean=torch.cat([task.clean for task in tasks]),
        goal=replace(like.goal, labels=labels, targets=torch.cat(targets) if targets else None),
    )


@dataclass(frozen=True)
class Universal(Learned):
    """One change d for all images, found by stochastic projected gradient ascent.

        d = argmax of the mean over images of min(margin(x + d), 2), within the budget

    References:
        The problem: Moosavi-Dezfooli et al. 2017, https://arxiv.org/abs/1610.08401
        The search, with a capped loss: Shafahi et al. 2020, https://arxiv.org/abs/1811.11304
    """

    def learn(self, pool: Task, batches: Iterator[Task]) -> Callable[[Task], Tensor]:
        def gradient_at(change: Tensor) -> Tensor:
            task = next(batches)
            return normalised(
                gradient_through(task, lambda d: added(task.clean, d), change, ENOUGH_MARGIN)
            )

        zero = torch.zeros_like(pool.clean[:1])
        change = ascend_change(gradient_at, zero, pool.budget, self.steps, self.step_size, MOMENTUM)
        # It is rounded once, here, so that every image gets the very same change.
        grey = zero + 128 / 255
        change = pool.budget.admit(grey + change, grey) - grey
        return lambda task: added(task.clean, change)
