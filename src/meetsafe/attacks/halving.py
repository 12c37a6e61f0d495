"""Successive halving over pairs of an image and a class, on a guard's robust sentinels alone.

A robust network is close to linear within the budget, so a few steps show most of what an attack
can gain. Each round is longer than the last, and only the pairs that may still pass take part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.base import Best, cosine
from meetsafe.attacks.budget import unit_length
from meetsafe.attacks.objective import Response
from meetsafe.attacks.schedule import Stage, State
from meetsafe.attacks.task import Task

LAST_STEP_SIZE_SHARE, MOMENTUM = 0.03, 0.5
# A pair that passes by this share of its progress leaves enough room for the rest of the guard.
AMPLE = 0.05


def slack(response: Response) -> Tensor:
    """Return how far each image is under its highest alarm. It is negative if one sounds."""
    return -response.alarms.amax(1)


@dataclass(frozen=True)
class Round:
    """A search that raises the slack of each pair as far as it can.

    Attributes:
        effort: Its share of the usual steps.
        fewest_steps: The least number of steps.
        step_size: The first step's share of the budget. Later steps are smaller.
        within: A pair takes part if its gap is under this share of its progress so far, or under
            what two more rounds like the last one would gain.
        full_precision: Whether to do without bfloat16, whose noise decides the closest cases.
    """

    effort: float
    fewest_steps: int
    step_size: float
    within: float = math.inf
    full_precision: bool = False

    def climb(self, task: Task, point: Tensor, usual_steps: int) -> Best:
        """Return the candidate with the most slack for each image, and that slack."""
        task = task.full_precision() if self.full_precision else task
        steps = max(self.fewest_steps, math.ceil(self.effort * usual_steps))
        budget, best, direction = task.budget, Best(task.clean), torch.zeros_like(point)
        valid = budget.admit if self.full_precision else lambda point, _: budget.rounded(point)
        for step in range(steps):
            gradient, response = task.ascent(valid(point, task.clean), slack)
            best.offer(point, slack(response))
            direction = unit_length(gradient).add_(direction, alpha=MOMENTUM)
            size = budget.eps * self.step_size * cosine(1, LAST_STEP_SIZE_SHARE, step / steps)
            point = budget.project(point.add(budget.steepest(direction), alpha=size), task.clean)
        best.offer(point, slack(task.respond(valid(point, task.clean))))
        return best


RANDOM_START = Round(0.06, 4, 1.0)
ROUNDS = (
    Round(0.03, 3, 1.0),
    Round(0.1, 5, 1.0, within=1.0),
    Round(0.3, 5, 1.0, within=0.2),
    Round(1.0, 5, 1.0, within=0.05),
    Round(0.2, 5, 0.1, within=0.01, full_precision=True),
)


@dataclass
class Pairs:
    """The best that is known of each pair. Every tensor is shaped (images, classes, ...).

    Attributes:
        task: The attack on the robust sentinels alone.
        targets: The class of each pair.
        points: The candidate with the most slack.
        slack: The slack of that candidate.
        clean_slack: The slack of the clean image.
        last_gain: The slack that the pair's last round added, unless that was its first.
    """

    task: Task
    targets: Tensor
    points: Tensor
    slack: Tensor
    clean_slack: Tensor
    last_gain: Tensor

    @classmethod
    def of(cls, task: Task, classes: int, steps: int) -> Self:
        """Pair each image with its likeliest classes, and with one that a random start leads to."""
        threshold = task.objective.threshold
        assert threshold is not None
        scores = task.class_scores(task.clean)
        start = task.budget.random_point(task.clean, task.generator)
        found = RANDOM_START.climb(task, start, steps).images
        reached = task.goal.wanted_class(task.class_scores(found))
        targets = torch.cat([reached[:, None], task.goal.ranked(scores, classes)], 1)
        points = torch.stack([found] + [task.clean] * (targets.shape[1] - 1), 1)
        clean_slack = scores.gather(1, targets) - threshold
        return cls(task, targets, points, clean_slack.clone(), clean_slack, 0 * clean_slack)

    @property
    def progress(self) -> Tensor:
        return self.slack - self.clean_slack

    def promising(self, within: float) -> Tensor:
        if within == math.inf:
            return torch.ones_like(self.targets, dtype=torch.bool)
        return -self.slack <= torch.maximum(within * self.progress, 2 * self.last_gain)

    def search(self, among: Tensor, search: Round, steps: int, batch_size: int) -> None:
        """Run a round on these pairs, in full batches whatever images they belong to."""
        pairs = among.nonzero()
        for first in range(0, len(pairs), batch_size):
            place = rows, _ = pairs[first : first + batch_size].unbind(1)
            aimed = self.task[rows].with_goal(targets=self.targets[place])
            best = search.climb(aimed, self.points[place], steps)
            if search.within < math.inf:
                self.last_gain[place] = best.merit - self.slack[place]
            self.points[place], self.slack[place] = best.images, best.merit

    def in_turn(self, among: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield one of these pairs for each image at a time, those with the most slack first.

        Yields:
            A mask of the images that have such a pair left, their classes and their candidates.
        """
        rows = torch.arange(len(among), device=among.device)
        order = self.slack.masked_fill(~among, -torch.inf).argsort(dim=1, descending=True)
        for columns in order.unbind(1)[: int(among.sum(1).max())]:
            yield among[rows, columns], self.targets[rows, columns], self.points[rows, columns]


@dataclass(frozen=True)
class SuccessiveHalving:
    """Finds the pairs that pass the robust sentinels, and attacks the whole guard from those.

    Attributes:
        quick: The stages that follow as soon as a pair passes.
        thorough: The stages for the pairs that are left when all others have been tried.
    """

    quick: Sequence[Stage]
    thorough: Sequence[Stage]

    def __call__(self, state: State) -> None:
        results, task = state.results, state.results.task
        if not state.steps:
            return
        assert task.objective.robust_part is not None
        pairs = Pairs.of(task.against(task.objective.robust_part), state.classes, state.steps)
        tried = torch.zeros_like(pairs.targets, dtype=torch.bool)
        racing = ~tried
        for search in ROUNDS:
            racing &= results.open[:, None] & ~tried & pairs.promising(search.within)
            pairs.search(racing, search, state.steps, task.objective.classifier.batch_size)
            needed = 0 if search is ROUNDS[-1] else AMPLE * pairs.progress
            passing = racing & (pairs.slack >= needed)
            for among, targets, hint in pairs.in_turn(passing):
                state.follow_from(hint, targets, among, self.quick)
            tried |= passing
        for among, targets, hint in pairs.in_turn(tried & results.open[:, None]):
            state.follow_from(hint, targets, among, self.thorough)
