"""An attack that changes only a few pixels, by any amount."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Best
from meetsafe.attacks.field.common import MOMENTUM, OwnBudget, gain, normalised, strength
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Sparse(OwnBudget):
    """Sets a few pixels to corners of the colour cube.

    With m the gradient under momentum, a pixel's best corner is c = [m > 0], and moving there is
    worth m . (c - x). Each step starts again from the clean image x, and sets the pixels that are
    worth most. On a linear model with two classes, that is the optimum.

    References:
        The threat model: Croce and Hein 2019, https://arxiv.org/abs/1909.05040

    Args:
        pixels: The most pixels that may change. All the channels of a pixel count as one.
        steps: How many gradients to take.
    """

    pixels: int = 100
    steps: int = 20

    def describe(self) -> str:
        return f"{self.pixels:,} pixel{'s' * (self.pixels != 1)}"

    def search(self, task: Task) -> Tensor:
        clean, best = task.clean, Best(task.clean)
        most = min(self.pixels, clean[0, 0].numel())
        images, heading = clean, torch.zeros_like(clean)
        for _ in range(self.steps):
            gradient, response = task.ascent(images, lambda response: gain(task, response))
            best.offer(images, strength(task, response))
            heading = normalised(gradient).add_(heading, alpha=MOMENTUM)
            corners = (heading > 0).to(clean)
            worth = (heading * (corners - clean)).sum(1).flatten(1)
            chosen = torch.zeros_like(worth).scatter_(1, worth.topk(most).indices, 1.0)
            images = torch.where(chosen.view_as(clean[:, :1]) > 0, corners, clean)
        best.offer(images, strength(task, task.respond(images)))
        return best.images
