"""Changes of colour that keep every shape."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.attacks.field.common import OwnBudget, check_at_most, strongest_of, uniform
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Colour(OwnBudget):
    """The worst of a few random colour matrices A, each applied to every pixel.

        x = argmax over A in A_1 ... A_tries of margin(A x)

    The tries alternate between a hue shift, which is a rotation about the grey axis, and a
    channel mix, which is the identity plus uniform noise.

    References:
        Hosseini and Poovendran 2018, https://arxiv.org/abs/1804.00499

    Args:
        degrees: The largest hue shift.
        mix: The largest share of a channel that is added to, or taken from, any channel.
        tries: How many to try on each image.
    """

    needs_gradients: ClassVar[bool] = False
    needs_colour: ClassVar[bool] = True

    degrees: float = 180.0
    mix: float = 0.4
    tries: int = 12

    def __post_init__(self) -> None:
        check_at_most(180, degrees=self.degrees)
        check_at_most(1, mix=self.mix)

    def describe(self) -> str:
        return f"hue shift up to {self.degrees:g} degrees or channel mix up to {100 * self.mix:g}%"

    def search(self, task: Task) -> Tensor:
        identity = torch.eye(3, device=task.clean.device)
        matrices = identity + self.mix * uniform(task, self.tries, len(task), 3, 3)
        angles = math.radians(self.degrees) * uniform(task, len(matrices[::2]), len(task), 1, 1)
        # Rodrigues' formula, about the axis (1, 1, 1).
        cross = (identity.roll(1, 0) - identity.roll(1, 1)) / math.sqrt(3)
        matrices[::2] = angles.cos() * identity + angles.sin() * cross + (1 - angles.cos()) / 3
        return strongest_of(
            task, (torch.einsum("noc,nchw->nohw", matrix, task.clean) for matrix in matrices)
        )
