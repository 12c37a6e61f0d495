"""Rotating, scaling, shifting and blurring batches of images, differentiably."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def warp_matrices(degrees: Tensor, zoom: Tensor, shift: Tensor, mirrored: Tensor) -> Tensor:
    """Return matrices shaped (..., 2, 3) that map a position in a warped image to its source.

    The image is mirrored, enlarged by `zoom`, turned anticlockwise, and moved right and down by
    `shift`, which is shaped (..., 2). Places are in pixels from the centre.
    """
    cos, sin = degrees.deg2rad().cos() / zoom, degrees.deg2rad().sin() / zoom
    side = 1 - 2 * mirrored.float()
    linear = torch.stack([side * cos, -side * sin, sin, cos], -1).unflatten(-1, (2, 2))
    return torch.cat([linear, -linear @ shift[..., None]], -1)


def source_grid(matrices: Tensor, source: torch.Size, result: torch.Size) -> Tensor:
    """Return the source position of each pixel of the result, from -1 to 1 on both axes."""
    down, across = (torch.arange(n, device=matrices.device) - (n - 1) / 2 for n in result[-2:])
    planes = [
        (row[:, 0] * across + row[:, 2]) + row[:, 1] * down[:, None]
        for axis, side in enumerate([source[-1], source[-2]])
        for row in [matrices[:, axis, :, None, None] * (2 / side)]
    ]
    return torch.stack(planes, -1)


def warped(images: Tensor, matrices: Tensor, padding: str) -> Tensor:
    """Warp each image by its own matrix. `padding` is "zeros", "border" or "reflection"."""
    grid = source_grid(matrices, images.shape, images.shape)
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def pasted(images: Tensor, patch: Tensor, matrices: Tensor) -> Tensor:
    """Paste one patch, shaped (1, C, h, w), onto each image, warped by that image's matrix."""
    grid = source_grid(matrices, patch.shape, images.shape)
    patches = patch.expand(len(images), -1, -1, -1)
    patches = F.grid_sample(patches, grid, padding_mode="border", align_corners=False)
    covered = (grid[..., 0].abs() < 1) & (grid[..., 1].abs() < 1)
    return torch.where(covered[:, None], patches, images)


def blurred(images: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur of `sigma` pixels, cut off at 3 sigma. Edges are repeated."""
    if sigma == 0:
        return images
    radius, channels = math.ceil(3 * sigma), images.shape[1]
    places = torch.arange(-radius, radius + 1, device=images.device)
    kernel = (-0.5 * (places / sigma).square()).softmax(0).repeat(channels, 1, 1, 1)
    across = F.conv2d(F.pad(images, [radius] * 4, mode="replicate"), kernel, groups=channels)
    return F.conv2d(across, kernel.mT, groups=channels)


def zoomed(images: Tensor, smallest: float) -> Tensor:
    """Enlarge a random part of each image, whose side is at least this share of the whole."""
    side = 1 - (1 - smallest) * torch.rand(len(images), 1, 1).square()
    shift = (2 * torch.rand(len(images), 2, 1) - 1) * (1.08 - side)
    maps = torch.cat([side * torch.eye(2), shift], 2).to(images)
    grid = F.affine_grid(maps, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
