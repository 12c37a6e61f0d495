"""Decoupled direction and norm (Rony et al. 2019)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, Best
from meetsafe.attacks.budget import lengths, per_image, unit_length
from meetsafe.attacks.task import Task

FIRST_STRIDE, LAST_STRIDE = 1.0, 0.01


@dataclass(frozen=True)
class Ddn(Attack):
    """Steps up the gradient on a sphere whose radius shrinks after a win and grows after a loss."""

    norms = ("l2",)
    least_norm = True

    steps: int = 100
    radius: float = 1.0
    gamma: float = 0.05

    def search(self, task: Task) -> Tensor:
        clean, best = task.clean, Best(task.clean)
        radius = clean.new_full((len(task),), self.radius)
        farthest = lengths(torch.maximum(clean, 1 - clean))
        point = clean
        for step in range(self.steps):
            # The point itself stays off the grid, or steps under half a grey level would vanish.
            candidate = task.budget.rounded(point)
            gradient, response = task.ascent(candidate)
            won = task.won(response)
            best.offer(candidate, -lengths(candidate - clean), won)
            cosine = (1 + math.cos(math.pi * step / self.steps)) / 2
            stride = LAST_STRIDE + (FIRST_STRIDE - LAST_STRIDE) * cosine
            change = (point - clean).add_(unit_length(gradient), alpha=stride)
            radius = torch.minimum(radius * (1 + self.gamma * torch.where(won, -1, 1)), farthest)
            point = torch.addcmul(clean, unit_length(change), per_image(radius)).clamp_(0, 1)
        return best.images
