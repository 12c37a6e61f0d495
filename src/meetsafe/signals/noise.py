"""How quiet an image's quietest places are."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.classifier import Classifier, Trace
from meetsafe.ops.principal import patches, principal_directions
from meetsafe.ops.squeezers import LEVELS
from meetsafe.signals.base import Lesson, Signal

PATCH = 4
# In squared grey levels: about half the variance of 8-bit rounding. Less than this is silence.
SILENCE = 0.04
SAMPLE, SAMPLE_PATCHES = 1000, 400_000


class Noise(Signal):
    """The image's noise floor, along the direction in which clean patches vary least.

    The floor is the log of the harmonic mean of local energy, which flat regions decide: a clean
    image has some, and a perturbation leaves none. Detailed images have a higher floor by nature,
    so the part that their energy in a mid-variance direction predicts is taken off.
    """

    kind = "noise"
    names = ("noise",)
    fitted = ("filters", "slope")
    filters: Tensor
    slope: Tensor

    def fit(self, lesson: Lesson) -> None:
        images, device = lesson.images[:SAMPLE], lesson.classifier.device
        channels, height, width = images.geometry.shape
        if min(height, width) <= PATCH:
            raise ValueError(f"the noise signal needs images larger than {PATCH}x{PATCH}")
        # An odd stride meets JPEG's 8-pixel blocks at every offset.
        stride = int(math.sqrt(len(images) * height * width / SAMPLE_PATCHES)) | 1

        def samples(batch: Tensor) -> Tensor:
            # With each channel's mean removed, every filter is silent on any flat colour.
            rows = patches(batch.to(device), (PATCH, PATCH), (stride, stride)).double()
            planes = rows.view(len(rows), channels, -1)
            return (planes - planes.mean(2, keepdim=True)).flatten(1)

        batches = map(samples, images.tracked("Measuring clean patches"))
        directions = principal_directions(batches, centred=False).directions
        if len(directions) == 0:
            raise ValueError("each clean image is one flat colour; give real ones")
        quiet_and_middle = directions[[0, len(directions) * 2 // 3]]
        self.filters = (LEVELS * quiet_and_middle).view(2, channels, PATCH, PATCH).float()
        covariance = torch.cat([self._floor_and_detail(b.to(device)) for b in images]).T.cov()
        self.slope = (covariance[0, 1] / covariance[1, 1]).nan_to_num(0.0).clamp(0, 1)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        floor, detail = self._floor_and_detail(images).unbind(1)
        return (floor - self.slope * detail)[:, None]

    def _floor_and_detail(self, images: Tensor) -> Tensor:
        # cuDNN convolves float32 with 10-bit mantissas by default, which would swamp the floor.
        precision = torch.float64 if images.is_cuda else torch.float32
        energy = F.conv2d(images.to(precision), self.filters.to(precision)).square() + SILENCE
        pairs = energy[:, 0, 1:] + energy[:, 0, :-1]
        floor = -(4 / (pairs[..., 1:] + pairs[..., :-1])).mean((1, 2)).log()
        return torch.stack([floor, energy[:, 1].log().mean((1, 2))], 1).float()
