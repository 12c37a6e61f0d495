"""CIELAB and the CIEDE2000 colour difference (Sharma et al. 2005), with finite gradients."""

import math

import torch
from torch import Tensor

from meetsafe.ops.devices import constant

SRGB_TO_XYZ = (
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
)
D65_WHITE = (0.95047, 1.0, 1.08883)
DEGREE = math.pi / 180
# Keeps square roots differentiable at grey, and where two colours are equal.
TINY = 1e-12


def rgb_to_lab(images: Tensor) -> Tensor:
    """Convert sRGB in [0, 1] to L*, a* and b*. The channels are on axis 1."""
    curved = ((images.clamp(min=0.04045) + 0.055) / 1.055) ** 2.4
    linear = curved.where(images > 0.04045, images / 12.92)
    matrix = constant(images, SRGB_TO_XYZ) / constant(images, D65_WHITE)[:, None]
    xyz = torch.einsum("ij,nj...->ni...", matrix, linear)
    roots = xyz.clamp(min=0.008856) ** (1 / 3)
    x, y, z = roots.where(xyz > 0.008856, 7.787 * xyz + 16 / 116).unbind(1)
    return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], 1)


def _chroma(a: Tensor, b: Tensor) -> Tensor:
    return (a.square() + b.square() + TINY).sqrt()


def _hue(a: Tensor, b: Tensor) -> Tensor:
    return torch.atan2(b, a.where((a != 0) | (b != 0), 1.0)) % math.tau


def _saturation(chroma: Tensor) -> Tensor:
    power = (chroma / 25) ** 3.5
    return power / (power.square() + 1).sqrt()


def ciede2000_squared(first: Tensor, second: Tensor) -> Tensor:
    """Return the squared difference between Lab colours, which have their channels on axis 1."""
    (light1, a1, b1), (light2, a2, b2) = first.unbind(1), second.unbind(1)
    stretch = 1.5 - _saturation((_chroma(a1, b1) + _chroma(a2, b2)) / 2) / 2
    chroma1, chroma2 = _chroma(stretch * a1, b1), _chroma(stretch * a2, b2)
    hue1, hue2 = _hue(stretch * a1, b1), _hue(stretch * a2, b2)
    turn = hue2 - hue1
    turn = turn - math.tau * turn.sign() * (turn.abs() > math.pi)
    hue, chroma = (hue1 + turn / 2) % math.tau, (chroma1 + chroma2) / 2
    ripple = (
        1
        - 0.17 * (hue - 30 * DEGREE).cos()
        + 0.24 * (2 * hue).cos()
        + 0.32 * (3 * hue + 6 * DEGREE).cos()
        - 0.20 * (4 * hue - 63 * DEGREE).cos()
    )
    from_middle = ((light1 + light2) / 2 - 50).square()
    in_light = (light2 - light1) / (1 + 0.015 * from_middle / (20 + from_middle).sqrt())
    in_chroma = (chroma2 - chroma1) / (1 + 0.045 * chroma)
    in_hue = 2 * (chroma1 * chroma2).sqrt() * (turn / 2).sin() / (1 + 0.015 * chroma * ripple)
    blueness = (-((hue / DEGREE - 275) / 25).square()).exp()
    rotation = -2 * _saturation(chroma) * (60 * DEGREE * blueness).sin()
    return in_light.square() + in_chroma.square() + in_hue.square() + rotation * in_chroma * in_hue
