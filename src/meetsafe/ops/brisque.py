"""The 36 BRISQUE features (Mittal et al. 2012), batched and differentiable.

Luminance is not rounded and shapes are interpolated, since either step would have no gradient.
"""

import torch
from torch import Tensor

from meetsafe.ops.devices import cached_constant, constant
from meetsafe.ops.resampling import LUMA

FEATURES = 36
WINDOW_REACH, WINDOW_SPREAD = 3, 7 / 6
NEIGHBOURS = ((0, 1), (1, 0), (1, 1), (-1, 1))
TINY, FLAT = 1e-12, 1e-9


@cached_constant
def _window(length: int) -> Tensor:
    """Return Gaussian smoothing along one axis as a matrix. The image is padded with zeros."""
    offsets = (torch.arange(length)[:, None] - torch.arange(length)).double()
    taps = torch.arange(-WINDOW_REACH, WINDOW_REACH + 1).double()
    weights, total = ((-(d / WINDOW_SPREAD).square() / 2).exp() for d in (offsets, taps))
    return weights * (offsets.abs() <= WINDOW_REACH) / total.sum()


@cached_constant
def _halving(length: int) -> Tensor:
    """Return antialiased bicubic halving along one axis as a matrix. Edges are mirrored."""
    half = max(1, length // 2)
    scale, places = length / half, torch.arange(-length, 2 * length)
    centres = (torch.arange(half).double() + 0.5) * scale - 0.5
    d = (centres[:, None] - places).abs() / scale
    cubic = torch.where(d <= 1, (1.5 * d - 2.5) * d**2 + 1, ((-0.5 * d + 2.5) * d - 4) * d + 2)
    weights = cubic * (d <= 2)
    mirrored = torch.minimum((places + 0.5).abs() - 0.5, 2 * length - 1 - places).long()
    matrix = weights.new_zeros(half, length).index_add_(1, mirrored, weights)
    return matrix / matrix.sum(1, keepdim=True)


@cached_constant
def _shape_table() -> Tensor:
    """Tabulate the shapes of generalised Gaussians against their ratio E[|x|]² / E[x²]."""
    shapes = torch.linspace(0.2, 10, 9801, dtype=torch.float64)
    logs = 2 * (2 / shapes).lgamma() - (1 / shapes).lgamma() - (3 / shapes).lgamma()
    return torch.stack([shapes, logs.exp()])


def shape_for(ratio: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shape with this ratio of moments, and the ratio clamped to the table's range."""
    ratio = ratio.double()
    shapes, ratios = _shape_table(ratio)
    ratio = ratio.clamp(ratios[0], ratios[-1])
    above = torch.searchsorted(ratios, ratio.detach().contiguous()).clamp(1, len(ratios) - 1)
    share = (ratio - ratios[above - 1]) / (ratios[above] - ratios[above - 1])
    return shapes[above - 1].lerp(shapes[above], share), ratio


def _normalised(luma: Tensor) -> Tensor:
    rows, columns = (_window(luma, length) for length in luma.shape[1:])
    mean = rows @ luma @ columns
    variance = rows @ luma.square() @ columns - mean.square()
    deviation = luma - mean
    # Flat regions must give exact zeros: rounding would give them signs, and signs are counted.
    deviation = deviation * (deviation.abs() > FLAT)
    return deviation / ((variance.abs() + TINY).sqrt() + 1)


def _statistics(luma: Tensor) -> Tensor:
    field = _normalised(luma).float()
    power = field.square().mean((1, 2))
    columns = [shape_for(field.abs().mean((1, 2)).square() / (power + TINY))[0], power]
    pixels = field.shape[1:].numel()
    for shift in NEIGHBOURS:
        products = (field * field.roll(shift, (1, 2))).flatten(1)
        sides = products.clamp(max=0), products.clamp(min=0)
        energies = [torch.linalg.vecdot(side, side) for side in sides]
        counts = [side.detach().sign().sum(1).abs().clamp(min=1) for side in sides]
        left, right = (
            energy / count + TINY for energy, count in zip(energies, counts, strict=True)
        )
        balance = (left / right).double().sqrt()
        ratio = (sides[1].sum(1) - sides[0].sum(1)).square() / (pixels * sum(energies) + TINY)
        shape, ratio = shape_for(ratio * (balance**3 + 1) * (balance + 1) / (balance**2 + 1) ** 2)
        columns += [shape, (right.sqrt() - left.sqrt()) * ratio.sqrt(), left, right]
    return torch.stack([column.double() for column in columns], 1)


def brisque_features(images: Tensor) -> Tensor:
    """Return 18 statistics of the luminance at full size and 18 at half, as float64 (N, 36)."""
    # Local variance is a difference of large squares, which float32 would lose in flat regions.
    weights = LUMA if images.shape[1] == 3 else (1 / images.shape[1],) * images.shape[1]
    images = images.double()
    luma = (images * (255 * constant(images, weights)).view(-1, 1, 1)).sum(1)
    rows, columns = (_halving(luma, length) for length in luma.shape[1:])
    return torch.cat([_statistics(luma), _statistics(rows @ luma @ columns.T)], 1)
