"""What the field attacks share: their gain, their random draws and two kinds of search."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.squeezers import straight_through
from meetsafe.ops.warps import warp_matrices

MOMENTUM = 0.9
# Every image with pixels in [0, 1].
ANY_IMAGE = Budget("linf", 1.0)
# Added to the gain of a candidate that wins, so that it beats any that does not.
WIN_BONUS = 1e3


@dataclass(frozen=True)
class OwnBudget(Attack):
    """An attack that its own options limit, so it takes no eps."""

    norms: ClassVar[tuple[str, ...]] = ("linf",)
    needs_budget: ClassVar[bool] = False

    @abstractmethod
    def describe(self) -> str:
        """Return the attack's budget in words, for a report."""


@dataclass(frozen=True)
class Prepared(Attack):
    """An attack that has loaded or learned what it needs, and only has to `apply` it."""

    apply: Callable[[Task], Tensor]

    def search(self, task: Task) -> Tensor:
        return self.apply(task)


def check_at_most(most: float, **options: float) -> None:
    for name, value in options.items():
        if not 0 <= value <= most:
            raise ValueError(f"{name} must be between 0 and {most:g}, not {value!r}")


def uniform(task: Task, *shape: int) -> Tensor:
    """Draws between -1 and 1. They are made on the CPU, so every device gets the same."""
    draws = 2 * torch.rand(shape, generator=task.generator) - 1
    return draws.to(task.clean.device, non_blocking=task.clean.is_cuda)


def random_warps(
    task: Task, count: int, degrees: float, shift: float, scale: float = 0.0, mirror: bool = False
) -> Tensor:
    """Draw `count` warp matrices for each image. `shift` and `scale` are shares of its size."""
    turn, zoom, right, down, side = uniform(task, 5, count, len(task))
    height, width = task.clean.shape[2:]
    moves = shift * torch.stack([right * width, down * height], -1)
    return warp_matrices(degrees * turn, 1 + scale * zoom, moves, (side > 0) & mirror)


def gain(task: Task, response: Response) -> Tensor:
    """Return the logit margin by which the model is fooled. On a guard, its alarms count too."""
    return task.goal.gain(response) if task.guarded else task.goal.margin(response.logits)


def gradient_through(
    task: Task, view: Callable[[Tensor], Tensor], point: Tensor, most: float = math.inf
) -> Tensor:
    """Return the gradient at `point` of the gains of `view(point)`, each capped at `most`."""
    with torch.enable_grad():
        leaf = point.detach().requires_grad_()
        return gradient_of(gain(task, task.respond(view(leaf))).clamp(max=most), leaf)


def normalised(gradient: Tensor) -> Tensor:
    """Scaled to a mean size of 1, so that every step weighs the same in the momentum."""
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)


def added(clean: Tensor, change: Tensor) -> Tensor:
    """Add and clip to [0, 1]. A clipped pixel keeps its gradient, so that it can come back."""
    total = clean + change
    return straight_through(total.detach().clamp(0, 1), total)


def ascend_change(
    gradient_at: Callable[[Tensor], Tensor],
    zero: Tensor,
    budget: Budget,
    steps: int,
    step_size: float,
    momentum: float,
) -> Tensor:
    """Run `projected_ascent` on a change that all the images share, starting from `zero`."""
    # That loop keeps its point in [0, 1], so it is given half the change, about mid-grey.
    point = projected_ascent(
        lambda point: gradient_at(2 * point - 1),
        zero + 0.5,
        replace(budget, eps=budget.eps / 2),
        steps,
        step_size=step_size,
        momentum=momentum,
    )
    return 2 * point - 1


def strength(task: Task, response: Response) -> Tensor:
    """Return the merit by which candidates are ranked: any win first, and then the gain."""
    return gain(task, response) + WIN_BONUS * task.goal.won(response)


def strongest_of(task: Task, candidates: Iterable[Tensor]) -> Tensor:
    """Return each image's strongest candidate among these batches. It takes no gradients."""
    best = Best(task.clean)
    for candidate in candidates:
        images = task.budget.rounded(candidate.clamp(0, 1))
        best.offer(images, strength(task, task.respond(images)))
    return best.images
