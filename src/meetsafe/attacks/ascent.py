"""Projected gradient ascent: the loop behind FGSM, PGD and adversarial training."""

from collections.abc import Callable

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget

# By default, the steps together can cross the budget this many times.
TOTAL_DISTANCE = 2.5


def projected_ascent(
    gradient_at: Callable[[Tensor], Tensor],
    clean: Tensor,
    budget: Budget,
    steps: int,
    *,
    start: Tensor | None = None,
    step_size: float = 0.0,
    momentum: float = 0.0,
) -> Tensor:
    """Follow a gradient within the budget, and return the last point. One step is FGSM.

    Args:
        gradient_at: Gives the gradient of the attacker's gain at a batch of images.
        clean: The images at the centre of the budget.
        budget: The norm and radius to stay within. The result is not rounded to 8 bits.
        steps: How many steps to take.
        start: The first point. By default it is the clean images.
        step_size: Each step's share of the radius. At 0 it is 2.5 / steps, but at most 1.
        momentum: The share of the previous direction that is added to each gradient.
    """
    size = budget.eps * (step_size or min(1.0, TOTAL_DISTANCE / max(1, steps)))
    point, direction = clean if start is None else start, torch.zeros_like(clean)
    for _ in range(steps):
        direction = gradient_at(point).add(direction, alpha=momentum)
        point = budget.project(point.add(budget.steepest(direction), alpha=size), clean)
    return point
