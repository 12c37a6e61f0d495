"""Rounding and median smoothing, with gradients that an attack can use."""

import torch
from torch import Tensor
from torch.nn import functional as F

LEVELS = 255


def straight_through(exact: Tensor, surrogate: Tensor) -> Tensor:
    """Return the values of `exact` with the gradient of `surrogate`."""
    if not surrogate.requires_grad:
        return exact
    return exact.detach() + (surrogate - surrogate.detach())


def from_levels(levels: Tensor, top: int = LEVELS) -> Tensor:
    """Scale levels from 0 to `top` to floats in [0, 1], with the same result on every device."""
    levels = levels if levels.is_floating_point() else levels.float()
    # CUDA divides by a Python number by multiplying with its inverse, which rounds differently.
    return levels / levels.new_full((), top)


def reduce_bits(images: Tensor, bits: int = 8) -> Tensor:
    """Round each channel to `bits` bits. The gradient passes through unchanged."""
    top = 2**bits - 1
    return straight_through(from_levels((images.detach() * top).round_(), top), images)


def to_bytes(images: Tensor) -> Tensor:
    return (images.detach() * LEVELS).round_().to(torch.uint8)


def median_2x2(images: Tensor) -> Tensor:
    """Apply a 2x2 median filter. Like SciPy's, it takes the higher of the two middle values."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    left, right = padded[..., :-1], padded[..., 1:]
    high, low = torch.maximum(left, right), torch.minimum(left, right)
    # The second largest of two sorted pairs is the lesser high or the greater low.
    return torch.maximum(
        torch.minimum(high[..., :-1, :], high[..., 1:, :]),
        torch.maximum(low[..., :-1, :], low[..., 1:, :]),
    )
