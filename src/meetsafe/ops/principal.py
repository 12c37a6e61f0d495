"""Principal directions of a stream of samples."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# A variance below this share of the samples' mean squared length is only rounding error.
ZERO_VARIANCE = 1e-12


class Principal(NamedTuple):
    """The directions with non-zero variance, as rows sorted from the lowest variance up."""

    mean: Tensor
    variances: Tensor
    directions: Tensor

    @property
    def whitener(self) -> Tensor:
        """The directions, scaled so that centred samples have unit variance along each."""
        return self.directions / self.variances.sqrt()[:, None]


def principal_directions(batches: Iterable[Tensor], *, centred: bool = True) -> Principal:
    """Decompose the covariance of (N, D) batches in float64, holding one batch at a time."""
    count, total, products = 0, torch.zeros(()), torch.zeros(())
    for batch in batches:
        samples = batch.double()
        count += len(samples)
        total = total + samples.sum(0)
        products = products + samples.T @ samples
    mean = total / count if centred else torch.zeros_like(total)
    covariance = (products - count * torch.outer(mean, mean)) / (count - 1)
    variances, vectors = torch.linalg.eigh(covariance)
    kept = variances > ZERO_VARIANCE * products.trace() / count
    return Principal(mean, variances[kept], vectors.T[kept])


def patches(images: Tensor, size: tuple[int, int], stride: tuple[int, int]) -> Tensor:
    """Return the patches of the images as rows, each flattened from (C, height, width)."""
    windows = images.unfold(2, size[0], stride[0]).unfold(3, size[1], stride[1])
    return windows.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
