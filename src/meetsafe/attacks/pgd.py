"""Projected gradient descent (Madry et al. 2018)."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Attack, Best, last_or_fallback
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Pgd(Attack):
    """Projected gradient descent, which takes many small steps within the budget.

    Each step is `x = project(x + step_size * eps * sign(g))`, with `g = ∇loss + momentum * g`. All
    steps are run, because an image that only just fools the model is easy to catch. It is from
    [Madry et al. (2018)](https://arxiv.org/abs/1706.06083).

    Args:
        steps: The number of steps.
        step_size: Each step's share of the budget. At 0, the steps add up to 2.5 budgets.
        random_start: Start at a random point within the budget.
        momentum: The share of the last direction that is kept. It averages out the rounding errors
            of the model's faster copy. At 0, the steps are the paper's.
    """

    steps: int = 40
    step_size: float = 0.0
    random_start: bool = True
    momentum: float = 0.3

    def search(self, task: Task) -> Tensor:
        budget, clean, fallback = task.budget, task.clean, Best(task.clean)

        def gradient_at(point: Tensor) -> Tensor:
            gradient, response = task.ascent(point)
            fallback.offer(point, task.goal.gain(response), task.goal.won(response))
            return gradient

        last = projected_ascent(
            gradient_at,
            clean,
            budget,
            self.steps,
            start=budget.random_point(clean, task.generator) if self.random_start else clean,
            step_size=self.step_size,
            momentum=self.momentum,
        )
        return last_or_fallback(task, last, fallback)
