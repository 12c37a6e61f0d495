"""DeepFool (Moosavi-Dezfooli et al. 2016)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.budget import Budget, lengths, per_image
from meetsafe.attacks.line_search import line_search
from meetsafe.attacks.task import Task
from meetsafe.ops.gradients import gradient_of

# This is added to each gap in logits, or a point exactly on the boundary would never move.
NUDGE = 1e-4
CANDIDATES = 10


def nearest_boundary(
    task: Task, point: Tensor, norm: str = "l2", candidates: int = CANDIDATES
) -> tuple[Tensor, Tensor]:
    """Return the step to the linearised model's nearest boundary, and which points are past it."""
    with torch.enable_grad():
        leaf = point.detach().requires_grad_()
        logits = task.unguarded().respond(leaf).logits
        fooled, classes = task.goal.fooled(logits.detach()), max(1, candidates - 1)
        leader = task.goal.split(logits)[1].amax(1, keepdim=True)
        gaps = logits.gather(1, task.goal.ranked(logits.detach(), classes)) - leader
        shortest = Best(torch.zeros_like(point))
        for gap in () if fooled.all() else gaps.unbind(1):
            gradient = gradient_of(gap, leaf, keep_graph=True)
            # A pixel at the end of its range cannot go further.
            gradient *= torch.where(gradient > 0, point < 1, point > 0)
            direction = Budget(norm).steepest(gradient)
            short = (task.goal.confidence - gap.detach()).abs() + NUDGE
            distance = short / (gradient * direction).sum((1, 2, 3))
            step = direction * per_image(distance)
            shortest.offer(step, -distance, lengths(step).isfinite())
    return shortest.images, fooled


@dataclass(frozen=True)
class DeepFool(Attack):
    """DeepFool, which steps to the nearest boundary of the linearised model until it is past it.

    Let `g` be another class's logit minus the true one's. In l2, the step is `|g| * ∇g / ‖∇g‖²` for
    the class where that is shortest. It is from
    [Moosavi-Dezfooli et al. (2016)](https://arxiv.org/abs/1511.04599).

    Args:
        steps: The most steps.
        candidates: How many of the likeliest classes to consider, counting the true one.
        overshoot: The share by which each step is lengthened, so that it crosses the boundary.
    """

    norms = ("l2", "linf")
    needs_budget = False

    steps: int = 50
    candidates: int = CANDIDATES
    overshoot: float = 0.02

    def search(self, task: Task) -> Tensor:
        points, rows = task.clean.clone(), torch.arange(len(task), device=task.clean.device)
        for _ in range(self.steps):
            step, fooled = nearest_boundary(
                task[rows], points[rows], task.budget.norm, self.candidates
            )
            rows, step = rows[~fooled], step[~fooled]
            if len(rows) == 0:
                break
            points[rows] = points[rows].add(step, alpha=1 + self.overshoot).clamp_(0, 1)
        return line_search(task, points, shrink=False)
