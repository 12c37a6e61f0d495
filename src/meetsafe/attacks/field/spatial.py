"""Rotations and shifts."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.field.common import OwnBudget, check_at_most, random_warps, strongest_of
from meetsafe.attacks.task import Task
from meetsafe.ops.warps import warped


@dataclass(frozen=True)
class Spatial(OwnBudget):
    """The worst of a few random rotations with shifts. What they uncover is black.

        x = argmax over T in T_1 ... T_tries of margin(T(x))

    References:
        Engstrom et al. 2019, https://arxiv.org/abs/1712.02779

    Args:
        degrees: The largest rotation.
        shift: The largest shift, as a share of the image's side.
        tries: How many to try on each image.
    """

    needs_gradients = False

    degrees: float = 30.0
    shift: float = 0.1
    tries: int = 12

    def __post_init__(self) -> None:
        check_at_most(180, degrees=self.degrees)
        check_at_most(0.9, shift=self.shift)

    def describe(self) -> str:
        return f"rotation up to {self.degrees:g} degrees and shift up to {100 * self.shift:g}%"

    def search(self, task: Task) -> Tensor:
        warps = random_warps(task, self.tries, self.degrees, self.shift)
        return strongest_of(task, (warped(task.clean, warp, "zeros") for warp in warps))
