"""The Square attack (Andriushchenko et al. 2020): random search that needs no gradients."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import per_image, unit_length
from meetsafe.attacks.objective import Response
from meetsafe.attacks.task import Task

# The squares' area halves at these points, in ten-thousandths of the steps.
HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
FIRST_TILES = 5
# Progress grows about as the square root of the queries. An image is given up if this multiple of
# that forecast would still not do, and that is checked after every so many queries.
OPTIMISM, REVIEW_EVERY = 1.5, 25

Window = tuple[slice, slice, slice, slice]


def _signs(task: Task, *shape: int) -> Tensor:
    signs = 2.0 * torch.randint(2, (*task.clean.shape[:2], *shape), generator=task.generator) - 1
    return signs.to(task.clean.device)


def _window(task: Task, side: int) -> Window:
    top, left = (
        int(torch.randint(length - side + 1, (), generator=task.generator))
        for length in task.clean.shape[2:]
    )
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _peak(height: int, width: int) -> Tensor:
    """Stack nested rectangles, of which the k-th from the centre has a height of 1 / k²."""
    rows, columns = (torch.arange(n).sub(n // 2).abs() for n in (height, width))
    ring = torch.maximum(rows[:, None], columns)
    heights = torch.arange(int(ring.max()) + 1.0, 0, -1).pow(-2).cumsum(0).flip(0)
    return heights[ring]


def _dipole(task: Task, side: int) -> Tensor:
    """Draw a peak beside a trough, of length 1, with a random sign in each image and channel."""
    shape = torch.cat([_peak(side - side // 2, side), -_peak(max(1, side // 2), side)])[:side]
    shape = shape.T if torch.rand((), generator=task.generator) < 0.5 else shape
    return _signs(task, 1, 1) * (shape / shape.square().sum().sqrt()).to(task.clean.device)


def _energy(patch: Tensor) -> Tensor:
    return patch.square().sum((2, 3), keepdim=True)


def _first_change(task: Task) -> Tensor:
    height, width = task.clean.shape[2:]
    if task.budget.norm == "linf":
        return task.budget.eps * _signs(task, 1, width).expand_as(task.clean)
    change, side = torch.zeros_like(task.clean), max(1, min(height, width) // FIRST_TILES)
    for top in range(height % side // 2, height - side + 1, side):
        for left in range(width % side // 2, width - side + 1, side):
            change[..., top : top + side, left : left + side] = _dipole(task, side)
    return task.budget.eps * unit_length(change)


def _proposal(task: Task, change: Tensor, side: int) -> Tensor:
    """Redraw one square of the change. In l2, it also gets the budget of a second square."""
    change, window, eps = change.clone(), _window(task, side), task.budget.eps
    if task.budget.norm == "linf":
        signs = _signs(task, 1, 1)
        # A square that already has these signs would waste the query.
        same = per_image((change[window] * signs >= 0).flatten(1).all(1))
        change[window] = eps * signs.where(~same, -signs)
        return change
    shape = _dipole(task, side) + change[window] / _energy(change[window]).sqrt().clamp(min=1e-12)
    unspent = (eps**2 - _energy(change).sum(1, keepdim=True)).relu() / change.shape[1]
    before = _energy(change)
    change[window] = change[_window(task, side)] = 0
    freed = (before - _energy(change)).relu()
    change[window] = shape * ((freed + unspent) / _energy(shape).clamp(min=1e-12)).sqrt()
    return change


def _merit(task: Task, response: Response) -> Tensor:
    merit = task.goal.hinge(response) if task.guarded else task.goal.margin(response.logits)
    return merit.nan_to_num(-torch.inf)


@dataclass(frozen=True)
class Square(Attack):
    """The Square attack, a random search that needs no gradients.

    Each query redraws the change within one random square, to `±eps` in l-infinity, and keeps it if
    `best wrong logit - true logit` grows. The squares shrink as the search goes on, and an image
    stops at its first success. It is from
    [Andriushchenko et al. (2020)](https://arxiv.org/abs/1912.00049).

    Args:
        steps: The most queries for each image.
        area: The share of the image that the first squares cover.
    """

    needs_gradients = False

    steps: int = 5000
    area: float = 0.8

    def search(self, task: Task) -> Tensor:
        return self.search_from(task, None)

    def search_from(self, task: Task, start: Tensor | None, *, give_up: bool = False) -> Tensor:
        """Search from `start`, or from the paper's. With `give_up`, leave hopeless images early."""
        start = task.clean + _first_change(task) if start is None else start
        # Small squares change the logits by less than bfloat16's noise.
        task, (height, width) = task.full_precision(), task.clean.shape[2:]
        result, rows = task.clean.clone(), torch.arange(len(task), device=start.device)
        point, merit = start, start.new_full((len(task),), -torch.inf)
        for step in range(self.steps):
            area = self.area / 2 ** bisect_left(HALVINGS, 10_000 * step / self.steps)
            smallest = 1 if task.budget.norm == "linf" else 3
            side = min(height, width, max(smallest, round(math.sqrt(area * height * width))))
            trial = task.clean + _proposal(task, point - task.clean, side) if step else start
            candidate = task.budget.rounded(trial := trial.clamp(0, 1))
            response = task.respond(candidate)
            better = (gain := _merit(task, response)) > merit
            point, merit = trial.where(per_image(better), point), gain.where(better, merit)
            if (done := task.goal.won(response)).any():
                candidate = task.budget.admit(trial, task.clean)
                done = task.confirmed(candidate, done)
                result[rows[done]] = candidate[done]
            if step == 0:
                first_merit = merit
            elif give_up and step % REVIEW_EVERY == 0:
                first = first_merit[rows]
                forecast = OPTIMISM * math.sqrt(self.steps / step) * (merit - first)
                hopeless = ~done & (first + forecast < 0)
                result[rows[hopeless]], done = point[hopeless], done | hopeless
            if done.any():
                task, rows, point, merit = task[~done], rows[~done], point[~done], merit[~done]
                if len(rows) == 0:
                    break
        result[rows] = point
        return result
