"""The gradient search that `adaptive` is made of, with its losses and its step rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.adam import Adam, adam_direction
from meetsafe.attacks.base import Best, cosine
from meetsafe.attacks.budget import per_image, unit_length
from meetsafe.attacks.losses import ALARM_HINGE
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task
from meetsafe.ops.gradients import gradient_of

# An exact check costs as much as several steps, so candidates are checked only this often.
CHECK_EVERY = 5
LAST_STEP_SIZE_SHARE, FULL_STEPS = 0.05, 50
# This weight orders equally flat pixels from the edge inwards. It is well under a grey level.
TIE_BREAK = 1e-3

# A rule takes a response and the images (`leaf`) that it came from. It returns the value to raise
# and the direction in which to step.
Rule = Callable[[Task, Response, Tensor], tuple[Tensor, Tensor]]


def cross_entropy(task: Task, response: Response, leaf: Tensor) -> tuple[Tensor, Tensor]:
    gain = task.goal.log_odds(response.logits)
    return gain, gradient_of(gain, leaf)


@dataclass(frozen=True)
class Hinge:
    """The goal's hinge loss, with `weight` on every alarm.

    The alarms of robust sentinels get `robust_weight` on top, because their gradients are much
    smaller than those of the other alarms.
    """

    weight: float = 1.0
    robust_weight: float = 0.0

    def __call__(self, task: Task, response: Response, leaf: Tensor) -> tuple[Tensor, Tensor]:
        gain = task.goal.hinge(response, self.weight)
        if response.robust_alarms is not None:
            gain = gain - self.robust_weight * (response.robust_alarms + ALARM_HINGE).relu().sum(1)
        return gain, gradient_of(gain, leaf)


@dataclass(frozen=True)
class SkipFlatRegions:
    """Follow another rule, but leave the flattest and outermost `share` of each image untouched.

    The noise signal jumps at the first small change to a flat region, and its gradient is then too
    weak to undo that change.
    """

    rule: Rule = field(default_factory=Hinge)
    share: float = 0.5

    def __call__(self, task: Task, response: Response, leaf: Tensor) -> tuple[Tensor, Tensor]:
        gain, gradient = self.rule(task, response, leaf)
        highest, minus_lowest = (F.max_pool2d(side, 3, 1, 1) for side in (task.clean, -task.clean))
        rows, columns = (torch.linspace(-1, 1, n, device=leaf.device) for n in leaf.shape[2:])
        outwards = TIE_BREAK * (rows[:, None].square() + columns.square())
        detail = (highest + minus_lowest).amax(1, keepdim=True) - outwards
        flattest = detail.flatten(1).kthvalue(int(self.share * detail[0].numel()) + 1).values
        return gain, gradient * (detail > per_image(flattest))


def selective(task: Task, response: Response, leaf: Tensor) -> tuple[Tensor, Tensor]:
    """Fool the classifier first, and only then lower the alarms (Bryniarski et al. 2021)."""
    unfooled, alarmed = task.goal.shortfalls(response)
    return -unfooled - alarmed, gradient_of(-unfooled.where(unfooled > 0, alarmed), leaf)


def orthogonal(task: Task, response: Response, leaf: Tensor) -> tuple[Tensor, Tensor]:
    """Step as `selective` does, but orthogonally to the gradient of the other goal."""
    unfooled, alarmed = task.goal.shortfalls(response)
    to_fool = gradient_of(task.goal.margin(response.logits), leaf, keep_graph=True)
    to_pass = gradient_of(-alarmed.where(alarmed > 0, response.alarms.amax(1)), leaf)
    first = per_image(unfooled > 0)
    wanted, other = to_fool.where(first, to_pass), unit_length(to_pass.where(first, to_fool))
    return -unfooled - alarmed, wanted - other * per_image((wanted * other).sum((1, 2, 3)))


class Stepper(Protocol):
    def step(self, point: Tensor, clean: Tensor, gradient: Tensor, gain: Tensor) -> Tensor: ...

    def keep(self, rows: Tensor) -> None:
        """Keep the state of these images, and drop that of all others."""


class SmoothStepper:
    """Takes Adam steps of a decaying size, which is given as a share of the budget.

    Steps along the gradient's sign would fill the budget with noise, which detectors find easily.
    """

    def __init__(self, task: Task, start: Tensor, steps: int, step_size: float) -> None:
        self.budget, self.steps, self.adam = task.budget, steps, Adam(start)
        # A short search takes larger steps, so that it can still cross the whole budget.
        self.step_size = step_size * max(1, FULL_STEPS / steps)

    def keep(self, rows: Tensor) -> None:
        self.adam.keep(rows)

    def step(self, point: Tensor, clean: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        return self.moved(point, clean, *self.adam.moments(unit_length(gradient)))

    def moved(self, point: Tensor, clean: Tensor, mean: Tensor, square: Tensor) -> Tensor:
        """Return the point after a step of the current size, for these moments of the gradient."""
        decay = cosine(1, LAST_STEP_SIZE_SHARE, (self.adam.taken - 1) / self.steps)
        # Adam would weigh all pixels alike, which wastes an l2 budget.
        direction = unit_length(mean) if self.budget.norm == "l2" else adam_direction(mean, square)
        ahead = point.add(direction, alpha=self.budget.eps * self.step_size * decay)
        return self.budget.project(ahead, clean)


MakeStepper = Callable[[Task, Tensor, int], Stepper]
FINE, USUAL, COARSE = (partial(SmoothStepper, step_size=share) for share in (0.015, 0.05, 0.2))


def descend(task: Task, start: Tensor, steps: int, rule: Rule, make_stepper: MakeStepper) -> Tensor:
    """Return each image's first confirmed success, or else the candidate that came closest.

    Gradients are taken at the rounded point, so the search sees what the guard will be given.
    """
    best, unconfirmed = Best(task.clean), Best(task.clean)
    rows = torch.arange(len(task), device=start.device)
    point, stepper = start, make_stepper(task, start, steps)
    for step in range(steps + 1):
        with torch.enable_grad():
            leaf = task.budget.rounded(point).detach().requires_grad_()
            response = task.respond(leaf)
            gain, gradient = rule(task, response, leaf)
        best.offer(point, merit := task.goal.hinge(response), rows=rows)
        unconfirmed.offer(point, merit, task.goal.won(response))
        point = stepper.step(point, task.clean, gradient.detach(), gain.detach())
        if (step % CHECK_EVERY == 0 or step == steps) and unconfirmed.found.any():
            candidate = task.budget.admit(unconfirmed.images, task.clean)
            done = task.confirmed(candidate, unconfirmed.found)
            best.images[rows[done]] = candidate[done]
            task, rows, point = task[~done], rows[~done], point[~done]
            if len(rows) == 0:
                break
            unconfirmed = Best(task.clean)
            stepper.keep(~done)
    return best.images
