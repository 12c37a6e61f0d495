"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best, last_or_fallback
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Pgd(Attack):
    """Runs every step, since images that only just fool the model are easy to catch.

    `step_size` is a share of the budget; left at 0, the steps add up to 2.5 budgets. A little
    `momentum` averages out a tuned copy's rounding; with 0, the steps are the paper's.
    """

    steps: int = 40
    step_size: float = 0.0
    random_start: bool = True
    momentum: float = 0.3

    def search(self, task: Task) -> Tensor:
        budget, clean = task.budget, task.clean
        stride = budget.eps * (self.step_size or min(1.0, 2.5 / self.steps))
        point = budget.random_point(clean, task.generator) if self.random_start else clean
        fallback, heading = Best(clean), torch.zeros_like(clean)
        for _ in range(self.steps):
            gradient, response = task.ascent(point)
            fallback.offer(point, task.gain(response), task.won(response))
            heading = gradient.add_(heading, alpha=self.momentum)
            point = budget.project(point.add(budget.steepest(heading), alpha=stride), clean)
        return last_or_fallback(task, point, fallback)
