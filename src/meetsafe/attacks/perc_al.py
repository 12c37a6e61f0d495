"""PerC-AL (Zhao et al. 2020): the least perceptual colour difference."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best, cosine
from meetsafe.attacks.budget import unit_length
from meetsafe.attacks.line_search import line_search
from meetsafe.attacks.task import Task
from meetsafe.ops.colour import ciede2000_squared, rgb_to_lab
from meetsafe.ops.gradients import gradient_of

LOSS_STEP_SIZES = 1.0, 0.01
COLOUR_STEP_SIZE, TARGETED_COLOUR_STEP_SIZE = 0.1, 0.5


@dataclass(frozen=True)
class PercAl(Attack):
    """PerC-AL, which looks for the change in colour that people notice least.

    While the attack fails, it steps along `∇loss / ‖∇loss‖`. While it succeeds, it steps along
    `-∇E / ‖∇E‖`, where `E` sums the pixels' squared CIEDE2000 colour differences. The success with
    the least `E` is kept. It is from [Zhao et al. (2020)](https://arxiv.org/abs/1911.02466).

    Args:
        steps: The number of steps.
    """

    norms = ("l2", "linf")
    needs_budget = False
    needs_colour = True

    steps: int = 1000

    def search(self, task: Task) -> Tensor:
        clean, best = task.clean, Best(task.clean)
        original, point = rgb_to_lab(clean), clean
        colour_step_size = TARGETED_COLOUR_STEP_SIZE if task.goal.targeted else COLOUR_STEP_SIZE
        for step in range(self.steps):
            candidate = task.budget.rounded(point)
            direction, response = task.ascent(candidate)
            direction = unit_length(direction) * cosine(*LOSS_STEP_SIZES, step / self.steps)
            if len(rows := task.goal.won(response).nonzero()[:, 0]):
                with torch.enable_grad():
                    leaf = candidate[rows].requires_grad_()
                    difference = ciede2000_squared(original[rows], rgb_to_lab(leaf)).sum((1, 2))
                    back = unit_length(gradient_of(difference, leaf))
                best.offer(point[rows], -difference.detach(), rows=rows)
                direction[rows] = -back * colour_step_size * cosine(1, 0.1, step / self.steps)
            point = task.budget.project(point + direction, clean)
        return line_search(task, best.images, shrink=False)
