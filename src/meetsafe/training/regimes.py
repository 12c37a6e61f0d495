"""The losses and inputs of plain training, adversarial learning and reverse cross-entropy."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.budget import Budget
from meetsafe.bayes.layers import kl
from meetsafe.ops.gradients import gradient_of


def reverse_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss of Pang et al. (2018), for each image. The raw outputs are minus the logits."""
    log_shares = (-logits).log_softmax(1)
    return (log_shares.gather(1, labels[:, None])[:, 0] - log_shares.sum(1)) / (logits.shape[1] - 1)


class Loss(nn.Module):
    """The regime's mean loss. With Bayesian layers, that is the negative evidence lower bound."""

    def __init__(self, logits: nn.Module, regime: str, examples: int) -> None:
        super().__init__()
        self.logits, self.examples = logits, examples
        self.criterion = reverse_cross_entropy if regime == "rce" else F.cross_entropy

    def forward(self, images: Tensor, targets: Tensor) -> Tensor:
        mean: Tensor = self.criterion(self.logits(images).float(), targets).mean()
        return mean + kl(self) / self.examples


@torch.enable_grad()
def loss_gradient(network: Callable[[Tensor], Tensor], labels: Tensor, images: Tensor) -> Tensor:
    """Return the gradient of each image's cross-entropy with respect to its pixels."""
    leaf = images.detach().requires_grad_()
    return gradient_of(F.cross_entropy(network(leaf).float(), labels, reduction="none"), leaf)


def half_attacked(network: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Replace every second image by its FGSM version, in place, and return the batch."""
    half = images[::2].clone(memory_format=torch.channels_last)
    # Eval mode keeps this pass out of the batch-norm statistics.
    network.eval()
    images[::2] = projected_ascent(
        lambda point: loss_gradient(network, labels[::2], point), half, Budget("linf", eps), 1
    )
    network.train()
    return images
