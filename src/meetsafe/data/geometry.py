"""The shape a model takes, and how a picture of another shape gets there."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from meetsafe.ops.squeezers import from_levels, to_bytes

MAX_PIXELS = 80_000_000


def check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels; shrink the image first"
        )


def to_picture(pixels: Tensor) -> Image.Image:
    """A (C, H, W) image, uint8 or in [0, 1], as an 8-bit picture."""
    array = (pixels if pixels.dtype == torch.uint8 else to_bytes(pixels)).cpu().permute(1, 2, 0)
    return Image.fromarray(array.squeeze(2).numpy())


def to_pixels(picture: Image.Image) -> Tensor:
    """An 8-bit picture as uint8, (C, H, W)."""
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def to_float(pixels: Tensor) -> Tensor:
    scaled = from_levels(pixels) if pixels.dtype == torch.uint8 else pixels.float()
    return scaled.contiguous()


@dataclass(frozen=True)
class Geometry:
    """A model's input, and the resize and centre crop that lead to it.

    `resize` is the shorter side's length, or an exact (height, width); with none, a picture is
    scaled until it just covers the input. Libraries differ on where an odd margin puts the crop:
    torchvision and timm round it, transformers floors it.
    """

    channels: int
    height: int
    width: int
    resize: int | tuple[int, int] | None = None
    resample: int = Image.Resampling.BILINEAR.value
    floor_crop: bool = False

    def __post_init__(self) -> None:
        if min(self.shape) < 1:
            raise ValueError(f"an input size must be positive, not {self.height}x{self.width}")
        check_pixel_count(self.width, self.height)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width

    def conform(self, pixels: Tensor) -> Tensor:
        """A (C, H, W) image at the model's shape. One that has it already is not touched."""
        return to_float(self.shaped(pixels))

    def shaped(self, pixels: Tensor) -> Tensor:
        """As `conform`, but bytes stay bytes."""
        if len(pixels) != self.channels and not {len(pixels), self.channels} <= {1, 3}:
            raise ValueError(f"expected an image shaped {self.shape}, got {tuple(pixels.shape)}")
        if len(pixels) > self.channels:
            is_grey = bool((pixels == pixels[:1]).all())
            pixels = pixels[:1] if is_grey else to_pixels(to_picture(pixels).convert("L"))
        if pixels.shape[1:] != self.shape[1:]:
            planes = [pixels] if len(pixels) == 3 else pixels.split(1)
            framed = [to_pixels(self._framed(to_picture(plane))) for plane in planes]
            pixels = framed[0] if len(framed) == 1 else torch.cat(framed)
        return pixels.expand(self.shape)

    def _framed(self, picture: Image.Image) -> Image.Image:
        width, height = self._scaled_size(*picture.size)
        check_pixel_count(width, height)
        whole = int if self.floor_crop else round
        left, top = whole((width - self.width) / 2), whole((height - self.height) / 2)
        scaled = picture.resize((width, height), self.resample)
        return scaled.crop((left, top, left + self.width, top + self.height))

    def _scaled_size(self, width: int, height: int) -> tuple[int, int]:
        if self.resize is None:
            if width * self.height >= height * self.width:
                return width * self.height // height, self.height
            return self.width, height * self.width // width
        if isinstance(self.resize, int):
            shorter = min(width, height)
            return width * self.resize // shorter, height * self.resize // shorter
        return self.resize[1], self.resize[0]
