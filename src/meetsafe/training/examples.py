"""Training images as bytes, and their augmentation in batches on the device."""

import math
import tempfile
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.data.geometry import Geometry
from meetsafe.data.hashes import image_hashes
from meetsafe.data.images import ImageSet, common_shape, with_depth
from meetsafe.data.labels import Classes, classes_in, find_labels
from meetsafe.data.published import Labelled
from meetsafe.ops.resampling import resampled
from meetsafe.ops.squeezers import from_levels, to_bytes

PADDING = 4
READ_VALUES = 4_000_000


@dataclass(frozen=True)
class Examples:
    """Labelled images on the CPU, with each channel's `mean` and `std`.

    `pixels` is uint8 and channels-last. It is kept in a temporary file, so it may exceed memory.
    """

    pixels: Tensor
    labels: Tensor
    hashes: Tensor
    geometry: Geometry
    classes: Classes
    mean: Tensor
    std: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        pixels, labels, hashes = self.pixels[rows], self.labels[rows], self.hashes[rows]
        return replace(self, pixels=pixels, labels=labels, hashes=hashes)

    @classmethod
    def read(
        cls, data: Labelled, size: int | tuple[int, int] | None = None, depth: int | None = None
    ) -> Self:
        """Read images for a new network, whose input and classes follow from the data."""
        geometry = with_depth(Geometry(*common_shape(data.source, size)), data.source, depth)
        names = data.class_names
        classes = Classes(len(names), names) if names else classes_in(data.source, data.labels)
        return cls.shaped(data, geometry, classes)

    @classmethod
    def shaped(cls, data: Labelled, geometry: Geometry, classes: Classes) -> Self:
        """Read images for an existing model, which has this input and these classes."""
        if (labels := find_labels(data.source, data.labels, classes)) is None:
            raise ValueError("the training images have no labels; use class folders or labels.csv")
        images = ImageSet.of(
            data.source, geometry, max(1, READ_VALUES // math.prod(geometry.shape))
        )
        return cls.stored(images, labels.indices, geometry, classes)

    @classmethod
    def stored(cls, images: ImageSet, labels: Tensor, geometry: Geometry, classes: Classes) -> Self:
        """Store the images at this geometry. Their hashes are taken before resampling."""
        shape = len(images), geometry.height, geometry.width, geometry.channels
        with tempfile.TemporaryFile() as file:
            pixels = torch.from_numpy(np.memmap(file, np.uint8, "w+", shape=shape))
        hashes, moments, done = [], torch.zeros(2, geometry.channels, dtype=torch.float64), 0
        for batch in images.tracked("Reading images"):
            hashes.append(image_hashes(batch))
            batch = resampled(batch, geometry.shape).cpu()
            pixels[done : done + len(batch)] = to_bytes(batch).permute(0, 2, 3, 1)
            moments += torch.stack([batch.mean((2, 3)).sum(0), batch.square().mean((2, 3)).sum(0)])
            done += len(batch)
        mean, square = moments / done
        std = (square - mean.square()).clamp(min=1e-6).sqrt()
        return cls(pixels, labels, torch.cat(hashes), geometry, classes, mean, std)


def draw_augmentations(
    count: int, generator: torch.Generator, *, flip: bool, shift: int = PADDING
) -> Tensor:
    """For each image: its crop's top and left in the padded image, and whether it is mirrored."""
    offsets = PADDING - shift + torch.randint(2 * shift + 1, (count, 2), generator=generator)
    return torch.cat([offsets, torch.randint(1 + flip, (count, 1), generator=generator)], 1)


def augmented(pixels: Tensor, draws: Tensor) -> Tensor:
    """Crop and mirror bytes shaped (N, H, W, C), and return channels-last floats in [0, 1]."""
    count, height, width, channels = pixels.shape
    padded = F.pad(pixels, (0, 0, *[PADDING] * 4))
    top, left, mirrored = draws.view(count, 3, 1, 1).unbind(1)
    each, rows, columns = (torch.arange(n, device=pixels.device) for n in (count, height, width))
    columns = left + torch.where(mirrored > 0, columns.flip(0), columns)
    rows = each.view(-1, 1, 1) * padded.shape[1] + top + rows[:, None]
    chosen = padded.view(-1, channels).index_select(0, (rows * padded.shape[2] + columns).flatten())
    return from_levels(chosen.view(pixels.shape).permute(0, 3, 1, 2))
