"""The level of noise in the flattest regions of an image."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.principal import Principal, patches, principal_directions
from meetsafe.ops.squeezers import LEVELS

PATCH = 4
# This is added to every energy, so that smaller ones make no difference. It is in squared grey
# levels, and is about half the variance of 8-bit rounding.
ENERGY_OFFSET = 0.04
SAMPLE, SAMPLE_VALUES = 1000, 20_000_000
# Images whose shorter side is longer than this are treated as photos.
LARGE_SIDE = 96
# In white noise, the mean log energy at a high frequency exceeds that at a middle one by chance
# alone: by less than WHITE_EXCESS over the root of the number of places, which is three deviations.
# In dithering it does so by 0.2 to 1.2. Any further excess, times DITHER_WEIGHT, lowers the floor.
WHITE_EXCESS, DITHER_WEIGHT, DITHER_STRIDE = 9.0, 40.0, 2


def _dither_filters() -> Tensor:
    """Return 4x4 cosine filters of a high frequency and a middle one, in chroma."""
    places = torch.arange(PATCH)
    waves = F.normalize((math.pi * places[:, None] * (places + 0.5) / PATCH).cos())
    colour = F.normalize(torch.tensor([1.0, -2.0, 1.0]), dim=0).view(3, 1, 1)
    return LEVELS * torch.stack([colour * waves[i].outer(waves[j]) for i, j in [(2, 3), (1, 1)]])


def patch_rows(batches: Iterable[Tensor], count: int, side: int) -> Iterator[Tensor]:
    """Yield a sample of the patches of `count` images as rows, a few images at a time."""
    for images in (part for batch in batches for part in batch.split(16)):
        # An odd stride meets JPEG's 8-pixel blocks at every offset.
        stride = int(side * math.sqrt(count * images[0].numel() / SAMPLE_VALUES)) | 1
        # Each channel's mean is removed, so that every filter gives 0 on a flat colour.
        rows = patches(images, (side, side), (stride, stride)).double()
        planes = rows.view(len(rows), images.shape[1], -1)
        yield (planes - planes.mean(2, keepdim=True)).flatten(1)


class Noise(Signal):
    """The image's noise floor, along the direction in which clean patches vary least.

    The floor is the log of the harmonic mean of local energy, which flat regions decide: a clean
    image has some, and a perturbation leaves none. Detailed images have a higher floor by nature,
    so the part that their energy in a mid-variance direction predicts is taken off.

    In colour photos, dithering is not counted. It is told apart by having more energy at a
    high frequency than at middle ones, which neither gradients nor white noise have.
    """

    kind = "noise"
    names = ("noise",)
    tolerates_rounding = True
    # Pixel statistics raise false alarms when the source of the images changes.
    least_worth = 0.1
    fitted = ("filters", "slope", "dither_filters")
    filters: Tensor
    slope: Tensor
    dither_filters: Tensor

    def fit(self, fitting: FittingSet) -> None:
        images, device = fitting.images[:SAMPLE], fitting.classifier.device
        channels, height, width = images.geometry.shape
        if min(height, width) <= PATCH:
            raise ValueError(f"the noise signal needs images larger than {PATCH}x{PATCH}")
        side = self.patch_side(channels, min(height, width))
        batches = (batch.to(device) for batch in images.tracked("Measuring clean patches"))
        clean = principal_directions(patch_rows(batches, len(images), side), centred=False)
        if len(clean.directions) == 0:
            raise ValueError("each clean image is one flat colour; give real ones")
        middle = clean.directions[len(clean.directions) * 2 // 3]
        filters = torch.cat([self.quiet_directions(clean, fitting, side), middle[None]])
        self.filters = (LEVELS * filters).view(-1, channels, side, side).float()
        covariance = torch.cat([self._floor_and_detail(b.to(device)) for b in images]).T.cov()
        self.slope = (covariance[0, 1] / covariance[1, 1]).nan_to_num(0.0).clamp(0, 1)
        if channels == 3 and min(height, width) > LARGE_SIDE:
            self.dither_filters = _dither_filters().to(device)

    def patch_side(self, channels: int, image_side: int) -> int:
        return PATCH

    def quiet_directions(self, clean: Principal, fitting: FittingSet, side: int) -> Tensor:
        """Return the directions to measure, as rows whose squared lengths add up to 1."""
        return clean.directions[:1]

    def stride(self, images: Tensor) -> int:
        return 1

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        floor, detail = self._floor_and_detail(images).unbind(1)
        level = floor - self.slope * detail
        if len(self.dither_filters):
            energy = (
                F.conv2d(images, self.dither_filters, None, DITHER_STRIDE).square() + ENERGY_OFFSET
            )
            high, middle = energy.log().mean((2, 3)).unbind(1)
            by_chance = WHITE_EXCESS / math.sqrt(energy.shape[2] * energy.shape[3])
            level = level - DITHER_WEIGHT * (high - middle - by_chance).relu()
        return level[:, None]

    def _floor_and_detail(self, images: Tensor) -> Tensor:
        # TF32's rounding error is larger than the floor, so `plain_mode` must have turned it off.
        maps = F.conv2d(images, self.filters, None, self.stride(images))
        quiet, detail = (
            maps[:, :-1].square().sum(1) + ENERGY_OFFSET,
            maps[:, -1].square() + ENERGY_OFFSET,
        )
        pairs = quiet[:, 1:] + quiet[:, :-1]
        floor = -(4 / (pairs[..., 1:] + pairs[..., :-1])).mean((1, 2)).log()
        return torch.stack([floor, detail.log().mean((1, 2))], 1)
