"""The attacker that a sentinel trains against."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.budget import Budget
from meetsafe.ops.margins import is_among
from meetsafe.ops.resampling import shrinking
from meetsafe.training.regimes import loss_gradient

STRONG_STEPS, GREY = 10, 0.5
# Overfitting is catastrophic if accuracy under the training attack is at least LEAST_ACCURACY,
# and accuracy under a strong attack is less than COLLAPSE times that.
COLLAPSE, LEAST_ACCURACY = 0.6, 0.25


Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Adversary:
    """Takes `steps` gradient steps within the budget, on images with Gaussian `noise` added.

    Attributes:
        budget: The budget, for images of the size that the attacker works at.
        noise: The deviation of the noise, at that size too.
        steps: The number of steps.
        size: That size, if the sentinel gets smaller images. Shrinking weakens fine patterns, so
            an attack on the small images would train against changes that nobody can make.
        harmless: If there are such classes, the attacker wants only those.
    """

    budget: Budget
    noise: float = 0.0
    steps: int = 1
    size: tuple[int, int] | None = None
    harmless: tuple[int, ...] = ()

    def attacked(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        """The attacked images, with the noise added."""
        if not self.harmless:
            return self._attacked(network, images, labels)
        changes, others = torch.zeros_like(images), ~is_among(labels, self.harmless)
        if others.any():
            attacked = self._attacked(self._two_sided(network), images[others], 0 * labels[others])
            # Harmless images get the same changes, or being changed would give the others away.
            changes = (attacked - images[others])[(others.cumsum(0) - 1).clamp(min=0)]
        return images + changes

    def _two_sided(self, network: Network) -> Network:
        """Return the network with two logits: for the other classes, and for the harmless ones."""

        def logits(images: Tensor) -> Tensor:
            found = network(images).float()
            mask = is_among(torch.arange(found.shape[1], device=found.device), self.harmless)
            return torch.stack([found[:, ~mask].logsumexp(1), found[:, mask].logsumexp(1)], 1)

        return logits

    def _attacked(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        budget, steps = self.budget, self.steps if self.budget.eps else 0
        start = images
        if budget.norm == "linf" and steps and (steps == 1 or self.size is None):
            start = images + budget.eps * (2 * torch.rand_like(images) - 1)
        # A single step seldom overfits if it is not projected back towards the clean image
        # (de Jorge et al. 2022, https://arxiv.org/abs/2202.01181).
        centre, shrunk = start if steps == 1 else images, _unchanged
        if self.size is not None:
            shrunk = partial(_added_when_shrunk, centre)
            centre = start = images.new_full((*images.shape[:2], *self.size), GREY)
        noise = self.noise * torch.randn_like(centre) if self.noise else 0.0

        def gradient_at(point: Tensor) -> Tensor:
            return loss_gradient(lambda each: network(shrunk(each)), labels, point + noise)

        return shrunk(projected_ascent(gradient_at, centre, budget, steps, start=start) + noise)

    @torch.no_grad()
    def fails_on(self, network: Network, images: Tensor, labels: Tensor) -> Tensor:
        """Whether the attack fails, for each image that the attacker has a use for."""
        if self.harmless:
            others = ~is_among(labels, self.harmless)
            network, images, labels = self._two_sided(network), images[others], 0 * labels[others]
        if len(images) == 0:
            return labels.bool()
        return network(self._attacked(network, images, labels)).argmax(1) == labels

    @property
    def strongest(self) -> "Adversary":
        return replace(self, steps=STRONG_STEPS)

    def finds_overfitting(self, network: Network, images: Tensor, labels: Tensor) -> bool:
        """Whether the network resists this attack but not a stronger one (Wong et al. 2020)."""
        own, strong = (
            float(each.fails_on(network, images, labels).float().mean())
            for each in (self, self.strongest)
        )
        return own >= LEAST_ACCURACY and strong < COLLAPSE * own


def _unchanged(images: Tensor) -> Tensor:
    return images


def _added_when_shrunk(images: Tensor, large: Tensor) -> Tensor:
    """Add to the images what is left of a large image's difference from grey, once it is shrunk."""
    rows, columns = map(partial(shrinking, large), large.shape[2:], images.shape[2:])
    with torch.autocast(images.device.type, enabled=False):
        return images + rows @ (large @ columns.T) - GREY
