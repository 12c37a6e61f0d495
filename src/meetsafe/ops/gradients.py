"""Gradients with respect to images."""

import torch
from torch import Tensor


def gradient_of(values: Tensor, leaf: Tensor, *, keep_graph: bool = False) -> Tensor:
    """Return the gradient of each image's value with respect to `leaf`, with 0 in place of NaN."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    (gradient,) = torch.autograd.grad(
        values.sum(), leaf, retain_graph=keep_graph, materialize_grads=True
    )
    return gradient.nan_to_num(0.0, 1e30, -1e30).contiguous()
