"""The attacker that a sentinel trains against."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.attacks.budget import Budget
from meetsafe.ops.gradients import gradient_of

STRONG_STEPS = 10
# Overfitting is catastrophic when a strong attack leaves less than this share of what ours does.
COLLAPSE, LEAST_ACCURACY = 0.6, 0.25


@dataclass(frozen=True)
class Adversary:
    """Takes `steps` gradient steps within the budget, on images with Gaussian `noise` added."""

    budget: Budget
    noise: float = 0.0
    steps: int = 1

    def attacked(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        budget = self.budget
        noise = self.noise * torch.randn_like(images) if self.noise else 0.0
        point = images
        if budget.norm == "linf" and self.steps:
            point = images + budget.eps * (2 * torch.rand_like(images) - 1)
        for _ in range(self.steps if budget.eps else 0):
            with torch.enable_grad():
                leaf = point.detach().requires_grad_()
                loss = F.cross_entropy(network(leaf + noise).float(), labels, reduction="none")
                step = budget.eps * budget.steepest(gradient_of(loss, leaf))
            if self.steps == 1:
                # Left unprojected, one step from a random start seldom overfits (de Jorge 2022).
                point = (point + step).clamp(0, 1)
            else:
                point = budget.project(point + min(1.0, 2.5 / self.steps) * step, images)
        return point + noise

    @torch.no_grad()
    def withstood(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Whether each image keeps its label under this attack."""
        logits: Tensor = network(self.attacked(network, images, labels))
        return logits.argmax(1) == labels

    @property
    def strongest(self) -> "Adversary":
        return replace(self, steps=STRONG_STEPS)

    def is_outwitted(self, network: nn.Module, images: Tensor, labels: Tensor) -> bool:
        """Whether the network has learned to mislead this attack, not to resist (Wong 2020)."""
        own, strong = (
            float(each.withstood(network, images, labels).float().mean())
            for each in (self, self.strongest)
        )
        return own >= LEAST_ACCURACY and strong < COLLAPSE * own
