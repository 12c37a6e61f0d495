"""Carlini and Wagner's l2 attack (2017), and on a guard equation 8 of Stenhuis et al. (2025)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from meetsafe.attacks.adam import Adam
from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.budget import lengths, per_image
from meetsafe.attacks.deepfool import nearest_boundary
from meetsafe.attacks.line_search import line_search
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task

# Keeps black and white at a finite place in tanh's domain.
INSIDE = 0.999999
REVIEWS, PROGRESS = 20, 0.99
# When an image's loss stalls, its steps shrink by this factor. Below the slowest speed it stops.
SLOWDOWN, SLOWEST = 4, 1 / 100
OVERSHOOT, SETTLING_STEPS = 1.01, 10
# A bare model is nearly linear over this l2 length, so steps that add up to less can share a pass.
LINEAR_LENGTH, MOST_STEPS_A_PASS, FEWEST_PASSES = 2.5, 4, 25


def detector_hinge(excess: Tensor, threshold: float, kappa: float) -> Tensor:
    """Compute equation 8's (s / tau - 1 + kappa)+ from s - tau, so that tau may be negative."""
    return (excess / max(abs(threshold), 1e-6) + kappa).relu()


class Bracket:
    """A binary search for each image's weight, which grows tenfold until it is high enough."""

    def __init__(self, start: Tensor) -> None:
        self.weight, self.low, self.high = start, 0 * start, start + torch.inf

    def update(self, too_low: Tensor, enough: Tensor) -> None:
        self.low = self.weight.where(too_low, self.low)
        self.high = self.weight.where(enough, self.high)
        moved = torch.where(self.high.isinf(), 10 * self.weight, (self.low + self.high) / 2)
        self.weight = moved.where(too_low | enough, self.weight)


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """Carlini and Wagner's attack, which looks for the smallest change in l2.

    Adam minimises `‖change‖² + c * (confidence + kappa - margin)+`, where `margin` is the amount by
    which a wrong logit leads. A binary search finds each image's `c`. It is from
    [Carlini and Wagner (2017)](https://arxiv.org/abs/1608.04644), but starts at the nearest
    linearised boundary, and takes smaller steps when the loss stalls. On a bare model and small
    images, up to four steps share one pass, and follow the linearised margin in between.

    On a guard, the loss gains `d * ((score - threshold) / |threshold| + kappa)+`, with a search for
    `d` too. That is equation 8 of
    [Stenhuis et al. (2025)](https://doi.org/10.3389/fcomp.2025.1631561).

    Args:
        steps: The most steps in a round. At 0, it is 500, or 1,000 on a guard.
        rounds: The rounds of the binary search. At 0, there are 5, or 10 on a guard.
        confidence: The margin that a success must reach.
        kappa: How far past success each hinge goes on pushing.
        weight: The first value of `c` and `d`.
        step_size: Adam's learning rate.
    """

    norms = ("l2",)
    needs_budget = False

    steps: int = 0
    rounds: int = 0
    confidence: float = 0.0
    kappa: float = 0.05
    weight: float = 0.01
    step_size: float = 0.01

    def search(self, task: Task) -> Tensor:
        task = task.with_goal(confidence=task.goal.confidence + self.confidence)
        start = task.clean.new_full((len(task),), self.weight)
        best, on_class, on_detector = Best(task.clean), Bracket(start), Bracket(start)
        step, wrong = nearest_boundary(task, task.clean)
        near = task.clean.where(per_image(wrong), task.clean + OVERSHOOT * step)
        best.offer(task.clean, 0 * start, task.confirmed(task.clean, wrong))
        for _ in range(self.rounds or (10 if task.guarded else 5)):
            fooled, won = self._round(task, near, on_class.weight, on_detector.weight, best)
            on_class.update(~fooled, won)
            on_detector.update(fooled & ~won, won)
        return line_search(task, best.images)

    def _shortfall(self, task: Task, response: Response) -> Tensor:
        return task.goal.confidence + self.kappa - task.goal.margin(response.logits)

    def _penalty(self, task: Task, weights: tuple[Tensor, Tensor], response: Response) -> Tensor:
        penalty = weights[0] * self._shortfall(task, response).relu()
        if (threshold := task.objective.threshold) is None:
            return penalty
        return penalty + weights[1] * detector_hinge(response.alarms.amax(1), threshold, self.kappa)

    def _steps_a_pass(self, task: Task, steps: int) -> int:
        if task.guarded or task.objective.classifier.description.is_random:
            return 1
        step_length = self.step_size * math.sqrt(task.clean[0].numel())
        most = min(MOST_STEPS_A_PASS, steps // FEWEST_PASSES)
        return max(1, min(most, int(LINEAR_LENGTH / step_length))) if step_length else 1

    def _linearised(
        self, task: Task, weights: tuple[Tensor, Tensor], point: Tensor
    ) -> tuple[Callable[[Tensor], Tensor], Response]:
        """Take one pass. Return the penalty's gradient at any point nearby, and the response."""
        if task.guarded:
            gradient, response = task.ascent(point, partial(self._penalty, task, weights))
            return lambda near: gradient, response
        slope, response = task.ascent(point, lambda each: task.goal.margin(each.logits))
        short = self._shortfall(task, response)

        def gradient_at(near: Tensor) -> Tensor:
            is_short = (near - point).mul_(slope).sum((1, 2, 3)) < short
            return slope * per_image(-weights[0] * is_short)

        return gradient_at, response

    def _round(
        self, whole: Task, start: Tensor, on_class: Tensor, on_detector: Tensor, best: Best
    ) -> tuple[Tensor, Tensor]:
        """Run one round. Return which images fooled the model, and which also passed a guard."""
        steps = self.steps or (1000 if whole.guarded else 500)
        task, rows = whole, torch.arange(len(whole), device=on_class.device)
        low, high = task.budget.box(task.clean)
        middle, reach = (high + low) / 2, ((high - low) / 2).clamp(min=1e-9)
        free = ((start - middle) / reach).clamp(-INSIDE, INSIDE).atanh()
        # Dividing by the box's width keeps the step the same size in pixels under any budget.
        speed, step_size = torch.ones_like(on_class), self.step_size / float(2 * reach.max())
        adam, fooled, won = Adam(free), torch.zeros_like(rows) > 0, torch.zeros_like(rows) > 0
        lowest = reviewed = torch.full_like(on_class, torch.inf)
        shared = self._steps_a_pass(task, steps)
        between_reviews = shared * math.ceil(max(SETTLING_STEPS, steps // REVIEWS) / shared)
        for step in range(shared, steps + 1, shared):
            point = middle.addcmul(reach, squashed := free.tanh())
            weights = on_class[rows], on_detector[rows]
            gradient_at, response = self._linearised(task, weights, point)
            wins = task.goal.won(response)
            # The starting point may already succeed, so the first steps do not test the weights.
            if step > min(SETTLING_STEPS, steps // 2):
                fooled[rows] |= task.goal.fooled(response.logits)
                won[rows] |= wins
            best.offer(point, -(distance := lengths(point - task.clean)), wins, rows)
            lowest = torch.fmin(lowest, distance.square() + self._penalty(task, weights, response))
            for taken in range(shared):
                if taken:
                    point = middle.addcmul(reach, squashed := free.tanh())
                gradient = gradient_at(point).add(point - task.clean, alpha=2)
                gradient.mul_(reach * (1 - squashed.square()))
                free.addcmul_(adam.direction(gradient), per_image(speed), value=-step_size)
            if step % between_reviews == 0:
                speed = speed.where(lowest < PROGRESS * reviewed, speed / SLOWDOWN)
                if not (going := speed > SLOWEST).any():
                    break
                task, rows, free, lowest = task[going], rows[going], free[going], lowest[going]
                reviewed, speed, middle, reach = lowest, speed[going], middle[going], reach[going]
                adam.keep(going)
        return fooled, won
