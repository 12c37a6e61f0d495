"""Decoupled direction and norm (Rony et al. 2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best, cosine
from meetsafe.attacks.budget import lengths, per_image, unit_length
from meetsafe.attacks.deepfool import nearest_boundary
from meetsafe.attacks.line_search import line_search
from meetsafe.attacks.task import Task

FIRST_STEP_SIZE, LAST_STEP_SIZE = 1.0, 0.01
SMALLEST_RADIUS = 0.01


@dataclass(frozen=True)
class Ddn(Attack):
    """Decoupled direction and norm, a quick search for the smallest change in l2.

    Each step follows the gradient, and then scales the change to a radius `r`. The radius becomes
    `r * (1 - gamma)` after a success and `r * (1 + gamma)` after a failure. It is from
    [Rony et al. (2019)](https://arxiv.org/abs/1811.09600). So that one setting suits every image
    size, it starts at the nearest linearised boundary and measures its steps in radii.

    Args:
        steps: The number of steps.
        gamma: The share by which the radius changes at each step.
    """

    norms = ("l2",)
    needs_budget = False

    steps: int = 100
    gamma: float = 0.05

    def search(self, task: Task) -> Tensor:
        clean, best = task.clean, Best(task.clean)
        low, high = task.budget.box(clean)
        farthest = lengths(torch.maximum(clean - low, high - clean))
        change, _ = nearest_boundary(task, clean)
        radius = lengths(change).clamp(min=SMALLEST_RADIUS).minimum(farthest)
        best.offer(clean, torch.zeros_like(radius), task.confirmed(clean))
        gain = (
            task.goal.gain if task.guarded else lambda response: task.goal.margin(response.logits)
        )
        for step in range(self.steps):
            # The point itself stays off the grid, or steps under half a grey level would vanish.
            point = torch.addcmul(clean, unit_length(change), per_image(radius)).clamp_(low, high)
            candidate = task.budget.rounded(point)
            gradient, response = task.ascent(candidate, gain)
            won = task.goal.won(response)
            best.offer(point, -lengths(candidate - clean), won)
            step_size = radius * cosine(FIRST_STEP_SIZE, LAST_STEP_SIZE, step / self.steps)
            change = (point - clean).addcmul_(unit_length(gradient), per_image(step_size))
            radius = (radius * (1 + self.gamma * torch.where(won, -1, 1))).minimum(farthest)
        return line_search(task, best.images.where(per_image(best.found), point))
