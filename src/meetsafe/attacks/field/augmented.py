"""Gradient attacks that survive small changes to the image."""

import math
from dataclasses import dataclass, replace

from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Attack
from meetsafe.attacks.field.common import (
    MOMENTUM,
    added,
    ascend_change,
    check_at_most,
    gradient_through,
    normalised,
    random_warps,
)
from meetsafe.attacks.task import Task
from meetsafe.ops.warps import blurred, warped

# Warped gradients are noisy, and longer steps than PGD's make more of them.
TOTAL_DISTANCE = 8.0


@dataclass(frozen=True)
class Augmented(Attack):
    """Projected gradient ascent with momentum, in which each step sees a new random warp T.

        g = blur(gradient of margin(T(x)))
        m = momentum * m + g / mean(|g|)
        x = project(x + step * sign(m))

    On a guard, each step also follows the gradient at x itself, which is the image it judges.

    References:
        Momentum: Dong et al. 2018, https://arxiv.org/abs/1710.06081
        Input diversity: Xie et al. 2019, https://arxiv.org/abs/1803.06978
        Smoothed gradients: Dong et al. 2019, https://arxiv.org/abs/1904.02884
        Expectation over transformation: Athalye et al. 2018, https://arxiv.org/abs/1707.07397

    Args:
        steps: How many gradient steps to take.
        step_size: Each step's share of the budget. At 0, the steps add up to 8 budgets.
        momentum: The share of the previous direction that each step keeps.
        degrees: The largest rotation.
        scale: The largest change of size, as a share.
        shift: The largest shift, as a share of the image's side.
        mirror: Whether half of the warps mirror the image.
        blur: The deviation, in pixels, of a Gaussian blur of the gradient.
        grid: The change is made on a grid this many times coarser, and enlarged bilinearly.
    """

    steps: int = 20
    step_size: float = 0.0
    momentum: float = MOMENTUM
    degrees: float = 5.0
    scale: float = 0.2
    shift: float = 0.03
    mirror: bool = True
    blur: float = 0.0
    grid: int = 1

    def __post_init__(self) -> None:
        check_at_most(0.9, scale=self.scale, shift=self.shift)

    def search(self, task: Task) -> Tensor:
        clean, budget = task.clean, task.budget
        step_size = self.step_size or min(1.0, TOTAL_DISTANCE / self.steps)
        is_warped = self.degrees or self.scale or self.shift or self.mirror
        warps = iter(
            random_warps(task, self.steps, self.degrees, self.shift, self.scale, self.mirror)
        )

        def images_of(point: Tensor) -> Tensor:
            if self.grid == 1:
                return point
            return added(clean, F.interpolate(point, clean.shape[2:], mode="bilinear"))

        def view(point: Tensor) -> Tensor:
            images = images_of(point)
            return warped(images, next(warps), "border") if is_warped else images

        def gradient_at(point: Tensor) -> Tensor:
            gradient = gradient_through(task, view, point)
            if task.guarded and is_warped:
                gradient += gradient_through(task, images_of, point)
            return normalised(blurred(gradient, self.blur / self.grid))

        if self.grid == 1:
            last = projected_ascent(
                gradient_at, clean, budget, self.steps, step_size=step_size, momentum=self.momentum
            )
        else:
            zero = clean[..., :: self.grid, :: self.grid] * 0
            # Enlarging a change multiplies its l2 norm by about this much.
            growth = math.sqrt(clean.numel() / zero.numel()) if budget.norm == "l2" else 1.0
            coarse = replace(budget, eps=budget.eps / growth)
            last = images_of(
                ascend_change(gradient_at, zero, coarse, self.steps, step_size, self.momentum)
            )
        return budget.filled(last, clean)


@dataclass(frozen=True)
class Diverse(Augmented):
    """`Augmented` without mirroring."""

    mirror: bool = False


@dataclass(frozen=True)
class Smooth(Diverse):
    """`Diverse` with the gradient blurred by two pixels."""

    blur: float = 2.0


@dataclass(frozen=True)
class Coarse(Augmented):
    """`Augmented` on a grid four times coarser than the image."""

    grid: int = 4
