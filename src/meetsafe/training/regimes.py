"""The losses and inputs of the three regimes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def reverse_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Pang et al. (2018), for each image. The network's own outputs are minus its logits."""
    log_shares = (-logits).log_softmax(1)
    return (log_shares.gather(1, labels[:, None])[:, 0] - log_shares.sum(1)) / (logits.shape[1] - 1)


def losses(regime: str, logits: Tensor, labels: Tensor) -> Tensor:
    if regime == "rce":
        return reverse_cross_entropy(logits.float(), labels)
    return F.cross_entropy(logits.float(), labels, reduction="none")


def half_attacked(network: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """The batch with every second image replaced by its FGSM version."""
    leaf = images[::2].detach().clone(memory_format=torch.channels_last).requires_grad_()
    # In eval mode, so that this pass leaves the batch statistics alone.
    loss = losses("plain", network.eval()(leaf), labels[::2]).sum()
    network.train()
    images[::2] = (leaf.detach() + eps * torch.autograd.grad(loss, leaf)[0].sign()).clamp_(0, 1)
    return images
