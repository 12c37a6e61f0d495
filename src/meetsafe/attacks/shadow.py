"""The Shadow attack (Ghiasi et al. 2020): a large change that is smooth and nearly colourless."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.line_search import line_search
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task
from meetsafe.ops.gradients import gradient_of

START = 0.5


def total_variation(change: Tensor) -> Tensor:
    return change.diff(dim=2).square().sum((1, 2, 3)) + change.diff(dim=3).square().sum((1, 2, 3))


def colour_mean(change: Tensor) -> Tensor:
    return change.abs().mean((2, 3)).square().sum(1)


def dissimilarity(change: Tensor) -> Tensor:
    between_channels = (change - change.roll(1, 1)).square().sum(1)
    norms: Tensor = torch.linalg.vector_norm(between_channels, dim=(1, 2))
    return norms


def _loss(task: Task, response: Response) -> Tensor:
    """Return the cross-entropy to the target, plus any guard's alarms."""
    return F.softplus(-task.goal.log_odds(response.logits)) + task.goal.shortfalls(response)[1]


@dataclass(frozen=True)
class Shadow(Attack):
    """The Shadow attack, which makes a large change that is smooth and nearly colourless.

    Gradient descent minimises `cross-entropy + smoothness * TV + faintness * C + greyness * D`.
    With no target, it aims at the second likeliest class. It is from
    [Ghiasi et al. (2020)](https://arxiv.org/abs/2003.08937).

    Args:
        steps: The number of steps.
        step_size: The learning rate.
        smoothness: The weight of `TV`, the squared differences of neighbouring pixels' changes.
        faintness: The weight of `C`, the squared mean size of the change in each channel.
        greyness: The weight of `D`, the differences between the channels' changes.
    """

    norms = ("l2", "linf")
    needs_budget = False

    steps: int = 300
    step_size: float = 0.1
    smoothness: float = 0.1
    faintness: float = 20.0
    greyness: float = 10.0

    def search(self, task: Task) -> Tensor:
        clean, best = task.clean, Best(task.clean)
        aimed = task.with_goal(
            targets=task.goal.wanted_class(task.unguarded().respond(clean).logits)
        )
        noise = START * (2 * torch.rand(clean.shape, generator=task.generator) - 1)
        point = task.budget.project(clean + noise.to(clean.device), clean)
        for _ in range(self.steps):
            gradient, response = aimed.ascent(point, partial(_loss, aimed))
            with torch.enable_grad():
                change = (point - clean).requires_grad_()
                penalty = (
                    self.smoothness * total_variation(change)
                    + self.faintness * colour_mean(change)
                    + self.greyness * dissimilarity(change)
                )
                gradient += gradient_of(penalty, change)
            best.offer(point, -penalty.detach() - _loss(aimed, response), task.goal.won(response))
            point = task.budget.project(point.sub(gradient, alpha=self.step_size), clean)
        return line_search(task, best.images, shrink=False)
