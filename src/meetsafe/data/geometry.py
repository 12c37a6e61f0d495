"""The shape a model takes, and how a picture of another shape gets there."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from meetsafe.data.depth import DeepImage, is_between_levels
from meetsafe.ops.resampling import LUMA
from meetsafe.ops.squeezers import from_levels, to_bytes

MAX_PIXELS = 80_000_000
# A picture is cropped first if enlarging all of it would give this many times the model's input.
MAX_ENLARGED = 16
# Source pixels that the widest resampling filter reads on each side when it enlarges.
FILTER_REACH = 4


def check_pixel_count(width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if width * height > limit:
        raise ValueError(
            f"{width}x{height} is past the limit of {limit:,} pixels; shrink the image first"
        )


def to_picture(pixels: Tensor) -> Image.Image:
    """Convert a (C, H, W) image, uint8 or in [0, 1], to an 8-bit PIL image."""
    array = (pixels if pixels.dtype == torch.uint8 else to_bytes(pixels)).cpu().permute(1, 2, 0)
    return Image.fromarray(array.squeeze(2).numpy())


def to_pixels(picture: Image.Image) -> Tensor:
    """Convert a PIL image to (C, H, W). The result is uint8, or float32 for a float image."""
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def to_float(pixels: Tensor) -> Tensor:
    scaled = from_levels(pixels) if pixels.dtype == torch.uint8 else pixels.float()
    return scaled.contiguous()


def _grey(pixels: Tensor, is_deep: bool) -> Tensor:
    if (pixels == pixels[:1]).all():
        return pixels[:1]
    if is_deep:
        return (pixels * pixels.new_tensor(LUMA).view(3, 1, 1)).sum(0, keepdim=True).clamp(0, 1)
    return to_pixels(to_picture(pixels).convert("L"))


@dataclass(frozen=True)
class Geometry:
    """A model's input, and the resize and centre crop that lead to it.

    `resize` is the shorter side's length, or an exact (height, width); with none, a picture is
    scaled until it just covers the input. Libraries differ on where an odd margin puts the crop:
    torchvision and timm round it, transformers floors it.

    `depth` is how many bits the clean images use in their 16- or 32-bit samples, or 32 for floats.
    It is None for 8-bit images, and in files that do not record it. `dark` says that deep clean
    images have many samples below 256, so that such samples do not suggest 8-bit data.
    """

    channels: int
    height: int
    width: int
    resize: int | tuple[int, int] | None = None
    resample: int = Image.Resampling.BILINEAR.value
    floor_crop: bool = False
    depth: int | None = None
    dark: bool = False

    def __post_init__(self) -> None:
        if min(self.shape) < 1:
            raise ValueError(f"an input size must be positive, not {self.height}x{self.width}")
        check_pixel_count(self.width, self.height)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def at_size(self, height: int, width: int) -> Self:
        """Return the geometry at another size. Pictures are then scaled to just cover that size."""
        if (height, width) == self.shape[1:]:
            return self
        return replace(self, height=height, width=width, resize=None, floor_crop=False)

    def conform(self, pixels: Tensor | DeepImage) -> Tensor:
        """Bring a (C, H, W) image to the model's shape, and return it as floats in [0, 1]."""
        return to_float(self.shaped(pixels))

    def shaped(self, pixels: Tensor | DeepImage) -> Tensor:
        """Bring an image to the model's shape, without converting uint8 pixels to floats."""
        if isinstance(pixels, DeepImage):
            pixels = pixels.pixels(self.depth, self.dark, self._visible(*pixels.shape[1:]))
        if pixels.shape == self.shape:
            return pixels
        if len(pixels) != self.channels and not {len(pixels), self.channels} <= {1, 3}:
            raise ValueError(f"expected an image shaped {self.shape}, got {tuple(pixels.shape)}")
        is_deep = self.depth is not None and is_between_levels(pixels)
        if len(pixels) > self.channels:
            pixels = _grey(pixels, is_deep)
        if pixels.shape[1:] != self.shape[1:]:
            pixels = self._resized(pixels, is_deep)
        return pixels.expand(self.shape)

    def share_seen(self, height: int, width: int) -> float:
        """Return the share of a picture's area that is left after the crop."""
        if (height, width) == self.shape[1:]:
            return 1.0
        width, height = self._scaled_size(width, height)
        return min(1.0, self.width / width) * min(1.0, self.height / height)

    def _resized(self, pixels: Tensor, is_deep: bool) -> Tensor:
        if is_deep:
            pictures = [Image.fromarray(plane.numpy()) for plane in pixels.float().cpu()]
        else:
            pictures = list(map(to_picture, [pixels] if len(pixels) == 3 else pixels.split(1)))
        resized = torch.cat([to_pixels(self._resize_and_crop(picture)) for picture in pictures])
        # Cubic filters overshoot. Pillow clips that for bytes, but not for floats.
        return resized.clamp(0, 1) if is_deep else resized

    def _resize_and_crop(self, picture: Image.Image) -> Image.Image:
        size = self._scaled_size(*picture.size)
        left, top, right, bottom = self._crop(*size)
        if math.prod(size) <= max(math.prod(picture.size), MAX_ENLARGED * self.height * self.width):
            return picture.resize(size, self.resample).crop((left, top, right, bottom))
        kept = np.clip([(left, top), (right, bottom)], 0, size)
        box = kept * picture.size / size
        # Pillow keeps a box in float32, which is too coarse for a very long, thin picture.
        near = np.clip(box.round() + np.array([[-FILTER_REACH], [FILTER_REACH]]), 0, picture.size)
        part = picture.crop(tuple(near.ravel())).resize(
            tuple(kept[1] - kept[0]), self.resample, tuple((box - near[0]).ravel())
        )
        return part.crop(tuple(([(left, top), (right, bottom)] - kept[0]).ravel()))

    def _crop(self, width: int, height: int) -> tuple[int, int, int, int]:
        whole = int if self.floor_crop else round
        left, top = whole((width - self.width) / 2), whole((height - self.height) / 2)
        return left, top, left + self.width, top + self.height

    def _visible(self, height: int, width: int) -> tuple[slice, slice, slice]:
        """Return the index of the part of a (C, H, W) image that is left after the crop."""
        if (height, width) == self.shape[1:]:
            return np.s_[:, :, :]
        size = self._scaled_size(width, height)
        left, top = (np.maximum(self._crop(*size)[:2], 0) * (width, height) // size).tolist()
        return np.s_[:, top : max(height - top, top + 1), left : max(width - left, left + 1)]

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        if self.resize is None:
            if width * self.height >= height * self.width:
                return width * self.height // height, self.height
            return self.width, height * self.width // width
        if isinstance(self.resize, int):
            shorter = min(width, height)
            return width * self.resize // shorter, height * self.resize // shorter
        return self.resize[1], self.resize[0]
