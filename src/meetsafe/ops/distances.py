"""Distances between all pairs of vectors: (..., P, K) and (..., R, K) give (..., P, R).

`wasserstein` and `energy` read a vector's coordinates as a one-dimensional sample.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def coordinate(first: Tensor, second: Tensor) -> Tensor:
    """Return the mean absolute difference. Only this distance depends on the coordinates' order."""
    return torch.cdist(first, second, p=1) / first.shape[-1]


def wasserstein(first: Tensor, second: Tensor) -> Tensor:
    return coordinate(first.sort().values, second.sort().values)


def energy(first: Tensor, second: Tensor) -> Tensor:
    """Return sqrt(2 E|X - Y| - E|X - X'| - E|Y - Y'|), in float64 as the terms nearly cancel."""
    first, second = first.double().sort().values, second.double().sort().values
    length = first.shape[-1]
    points = first.flatten(-2)[..., None, :].expand(*second.shape[:-1], -1).contiguous()
    below = torch.searchsorted(second.detach().contiguous(), points.detach())
    sums = torch.nn.functional.pad(second.cumsum(-1), (1, 0))
    # Each point's summed distance to a sorted sample follows from how many of it lie below.
    apart = points * (2 * below - length) + (sums[..., -1:] - 2 * sums).gather(-1, below)
    across = apart.unflatten(-1, (-1, length)).sum(-1).mT
    ranks = 2 * torch.arange(length, dtype=first.dtype, device=first.device) - length + 1
    halved = across - (first @ ranks)[..., None] - (second @ ranks)[..., None, :]
    return torch.sqrt((2 * halved).clamp(min=1e-30)) / length


DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "wasserstein": wasserstein,
    "energy": energy,
    "coordinate": coordinate,
}
