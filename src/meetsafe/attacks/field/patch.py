"""Square patches that may hold any pixels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Best
from meetsafe.attacks.field.common import (
    ANY_IMAGE,
    MOMENTUM,
    OwnBudget,
    check_at_most,
    gain,
    gradient_through,
    normalised,
    strength,
    uniform,
)
from meetsafe.attacks.field.universal import ENOUGH_MARGIN, Learned
from meetsafe.attacks.task import Task
from meetsafe.ops.warps import pasted, warp_matrices


def patch_side(task: Task, area: float) -> int:
    """Return the side of the largest square that covers at most this share of an image."""
    height, width = task.clean.shape[2:]
    if (side := min(math.isqrt(int(area * height * width)), height, width)) == 0:
        raise ValueError(f"an area of {area:g} is under one pixel of these images; raise it")
    return side


def placed_at_random(task: Task, patch: Tensor, degrees: float, shrink: float) -> Tensor:
    """Paste the patch onto each of the task's images at a random angle, scale and position."""
    turn, size, right, down = uniform(task, 4, len(task))
    angle, zoom = (degrees * turn).deg2rad(), 1 - shrink * size.abs()
    extent = zoom * patch.shape[3] * (angle.cos().abs() + angle.sin().abs())
    height, width = task.clean.shape[2:]
    moves = torch.stack([right * (width - extent).relu(), down * (height - extent).relu()], -1) / 2
    return pasted(task.clean, patch, warp_matrices(degrees * turn, zoom, moves, turn * 0))


@dataclass(frozen=True)
class Patch(OwnBudget):
    """A patch p made for one image, at a random place marked by the mask M.

        p = argmax of margin(M * p + (1 - M) * x)

    References:
        Karmon et al. 2018, https://arxiv.org/abs/1801.02608

    Args:
        area: The largest share of the image that the patch may cover.
        steps: How many signed gradient steps to take.
        step_size: Each step's share of the pixel range.
    """

    area: float = 0.05
    steps: int = 40
    step_size: float = 0.1

    def __post_init__(self) -> None:
        check_at_most(1, area=self.area)

    def describe(self) -> str:
        return f"a patch on {100 * self.area:g}% of the image"

    def search(self, task: Task) -> Tensor:
        side, best = patch_side(task, self.area), Best(task.clean)
        down, across = (_random_span(task, side, length) for length in task.clean.shape[2:])
        mask = down[:, None, :, None] & across[:, None, None]

        def gradient_at(point: Tensor) -> Tensor:
            images = task.budget.rounded(point)
            gradient, response = task.ascent(images, lambda response: gain(task, response))
            best.offer(images, strength(task, response))
            return normalised(gradient * mask)

        last = projected_ascent(
            gradient_at, task.clean, ANY_IMAGE, self.steps, step_size=self.step_size, momentum=0.5
        )
        best.offer(last, strength(task, task.respond(task.budget.rounded(last))))
        return best.images


def _random_span(task: Task, side: int, length: int) -> Tensor:
    """Return a mask for each image, of `side` neighbouring positions out of `length`."""
    starts = torch.randint(length - side + 1, (len(task), 1), generator=task.generator)
    places = torch.arange(length) - starts
    return ((places >= 0) & (places < side)).to(task.clean.device)


@dataclass(frozen=True)
class UniversalPatch(Learned, OwnBudget):
    """One patch p for all images, which works at any place, angle and size T, as a sticker must.

        p = argmax of the mean over images and T of min(margin(paste(x, T(p))), 2)

    Each image then gets the patch at one random place. There is no search for a good place.

    References:
        Brown et al. 2017, https://arxiv.org/abs/1712.09665

    Args:
        area: The share of the image that the patch covers at its full size.
        degrees: The largest rotation.
        shrink: The largest share by which its side shrinks. Other options are those of `Learned`.
    """

    steps: int = 400
    step_size: float = 0.05
    area: float = 0.05
    degrees: float = 22.5
    shrink: float = 0.1

    def __post_init__(self) -> None:
        check_at_most(1, area=self.area)
        check_at_most(0.9, shrink=self.shrink)

    def describe(self) -> str:
        return f"one patch for all images, on {100 * self.area:g}% of each"

    def learn(self, pool: Task, batches: Iterator[Task]) -> Callable[[Task], Tensor]:
        def wearing(task: Task, patch: Tensor) -> Tensor:
            return placed_at_random(task, patch, self.degrees, self.shrink)

        def gradient_at(patch: Tensor) -> Tensor:
            task = next(batches)
            return normalised(
                gradient_through(task, lambda leaf: wearing(task, leaf), patch, ENOUGH_MARGIN)
            )

        side = patch_side(pool, self.area)
        grey = pool.clean.new_full((1, pool.clean.shape[1], side, side), 0.5)
        patch = projected_ascent(
            gradient_at, grey, ANY_IMAGE, self.steps, step_size=self.step_size, momentum=MOMENTUM
        )
        return lambda task: wearing(task, patch)
