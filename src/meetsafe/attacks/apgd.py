"""Auto-PGD (Croce and Hein 2020)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best, last_or_fallback
from meetsafe.attacks.budget import per_image
from meetsafe.attacks.task import Task

INERTIA, ENOUGH_RISES = 0.25, 0.75


def checkpoints(steps: int) -> list[int]:
    """List the steps at which the step size is reviewed. The first is 22% of the way in."""
    marks, gap = [22], 22
    while marks[-1] < 100:
        gap = max(gap - 3, 6)
        marks.append(marks[-1] + gap)
    return sorted({math.ceil(mark * steps / 100) for mark in marks})


class AutoStepper:
    """Steps with momentum. A stalled image halves its step size and returns to its best point."""

    def __init__(self, task: Task, start: Tensor, steps: int) -> None:
        self.budget, self.reviews = task.budget, checkpoints(steps)
        self.taken = self.reviewed = 0
        zeros = start.new_zeros(len(start))
        self.state = {
            "previous": start,
            "best": start,
            "best_gradient": torch.zeros_like(start),
            "step_size": zeros + 2 * task.budget.eps,
            "rises": zeros,
            "halved": zeros > 0,
            **dict.fromkeys(("gain", "best_gain", "reviewed_gain"), zeros - torch.inf),
        }

    def keep(self, rows: Tensor) -> None:
        self.state = {name: value[rows] for name, value in self.state.items()}

    def step(self, point: Tensor, clean: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        state = self.state
        record = per_image(gain > state["best_gain"])
        state["best"] = point.where(record, state["best"])
        state["best_gradient"] = gradient.where(record, state["best_gradient"])
        state["best_gain"] = torch.fmax(gain, state["best_gain"])
        state["rises"], state["gain"] = state["rises"] + (gain > state["gain"]), gain
        if self.taken in self.reviews:
            stalled = state["rises"] < ENOUGH_RISES * (self.taken - self.reviewed)
            stalled |= ~state["halved"] & (state["best_gain"] <= state["reviewed_gain"])
            point = state["best"].where(per_image(stalled), point)
            gradient = state["best_gradient"].where(per_image(stalled), gradient)
            state["step_size"] = state["step_size"] / (1 + stalled)
            state.update(rises=0 * state["rises"], halved=stalled, reviewed_gain=state["best_gain"])
            self.reviewed = self.taken
        ahead = torch.addcmul(point, self.budget.steepest(gradient), per_image(state["step_size"]))
        ahead = self.budget.project(ahead, clean)
        if self.taken:
            ahead = self.budget.project(ahead.lerp(2 * point - state["previous"], INERTIA), clean)
        state["previous"] = point
        self.taken += 1
        return ahead


@dataclass(frozen=True)
class Apgd(Attack):
    """Auto-PGD, a form of PGD that chooses its own step size.

    With `z` the result of a PGD step, `x` moves to `project(0.75 * z + 0.25 * (2 * x - previous))`.
    The step size starts at `2 * eps`, and halves whenever the loss stalls. The point with the
    highest loss is kept. It is from [Croce and Hein (2020)](https://arxiv.org/abs/2003.01690).

    Args:
        steps: The number of steps.
    """

    steps: int = 100

    def search(self, task: Task) -> Tensor:
        point = task.budget.random_point(task.clean, task.generator)
        stepper, highest, winning = AutoStepper(task, point, self.steps), Best(point), Best(point)
        for _ in range(self.steps + 1):
            gradient, response = task.ascent(point)
            highest.offer(point, gain := task.goal.gain(response))
            winning.offer(point, gain, task.goal.won(response))
            point = stepper.step(point, task.clean, gradient, gain)
        return last_or_fallback(task, highest.images, winning)
