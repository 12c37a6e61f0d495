"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.budget import per_image
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Pgd(Attack):
    """Runs every step, since images that only just fool the model are easy to catch.

    `step_size` is a share of the budget; by default the steps add up to 2.5 budgets.
    """

    steps: int = 40
    step_size: float | None = None
    random_start: bool = True

    def search(self, task: Task) -> Tensor:
        budget, clean = task.budget, task.clean
        stride = budget.eps * (self.step_size or min(1.0, 2.5 / self.steps))
        point = budget.random_point(clean, task.generator) if self.random_start else clean
        fallback = Best(clean)
        for _ in range(self.steps):
            gradient, response = task.ascent(point)
            fallback.offer(point, task.gain(response), task.won(response))
            point = budget.project(point.add(budget.steepest(gradient), alpha=stride), clean)
        last = budget.filled(point, clean)
        # The last step may have left a region where an earlier one had won.
        lost = fallback.found.clone()
        if lost.any():
            lost[fallback.found] = ~task[fallback.found].succeeded(last[fallback.found])
        return last.where(~per_image(lost), fallback.images)
