"""Bringing batches to another size or number of channels, differentiably."""

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.ops.devices import cached_constant, constant

LUMA = (0.299, 0.587, 0.114)


def resampled(images: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """Resize the images to (N, *shape). Grey is repeated, and colour becomes ITU-R 601 luma."""
    if (images.shape[1], shape[0]) == (3, 1):
        images = (images * constant(images, LUMA).view(3, 1, 1)).sum(1, keepdim=True)
    if images.shape[2:] != shape[1:]:
        images = F.interpolate(images, shape[1:], mode="bilinear", antialias=True)
    return images.expand(-1, *shape)


@cached_constant
def shrinking(side: int, new_side: int) -> Tensor:
    """Return the matrix by which `resampled` changes one side."""
    return resampled(torch.eye(side)[None, None], (1, new_side, side))[0, 0]
