"""The attacker that a sentinel trains against."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.budget import Budget
from meetsafe.training.regimes import loss_gradient

STRONG_STEPS = 10
# Overfitting is catastrophic if accuracy under the training attack is at least LEAST_ACCURACY,
# and accuracy under a strong attack is less than COLLAPSE times that.
COLLAPSE, LEAST_ACCURACY = 0.6, 0.25


@dataclass(frozen=True)
class Adversary:
    """Takes `steps` gradient steps within the budget, on images with Gaussian `noise` added."""

    budget: Budget
    noise: float = 0.0
    steps: int = 1

    def attacked(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """The attacked images, with the noise added."""
        budget, steps = self.budget, self.steps if self.budget.eps else 0
        noise = self.noise * torch.randn_like(images) if self.noise else 0.0
        start = images
        if budget.norm == "linf" and steps:
            start = images + budget.eps * (2 * torch.rand_like(images) - 1)

        def gradient_at(point: Tensor) -> Tensor:
            return loss_gradient(network, labels, point + noise)

        # A single step seldom overfits if it is not projected back towards the clean image
        # (de Jorge et al. 2022, https://arxiv.org/abs/2202.01181).
        centre = start if steps == 1 else images
        return projected_ascent(gradient_at, centre, budget, steps, start=start) + noise

    @torch.no_grad()
    def fails_on(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Whether each image keeps its label under this attack."""
        logits: Tensor = network(self.attacked(network, images, labels))
        return logits.argmax(1) == labels

    @property
    def strongest(self) -> "Adversary":
        return replace(self, steps=STRONG_STEPS)

    def finds_overfitting(self, network: nn.Module, images: Tensor, labels: Tensor) -> bool:
        """Whether the network resists this attack but not a stronger one (Wong et al. 2020)."""
        own, strong = (
            float(each.fails_on(network, images, labels).float().mean())
            for each in (self, self.strongest)
        )
        return own >= LEAST_ACCURACY and strong < COLLAPSE * own
