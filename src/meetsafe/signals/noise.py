"""Energy in the directions where clean image patches have almost none."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.classifier import Classifier, Trace
from meetsafe.ops.principal import patches, principal_directions
from meetsafe.ops.squeezers import LEVELS
from meetsafe.signals.base import Lesson, Signal

PATCH = 5
QUIET, CONSTANT, TEXTURE = 4, 2, 2
# Added to whitened energy before the logarithm, so that flat regions do not run off to -inf.
FLOOR = 0.02
ROUNDING_SPREAD = 1 / (LEVELS * math.sqrt(12))
SAMPLE, SAMPLE_PATCHES = 1000, 400_000


class Noise(Signal):
    """Mean log-energy along the quietest principal directions of clean patches.

    Detailed images have more of it by nature, so the part that their energy in two mid-variance
    directions predicts is taken off. The logarithm lets flat regions, where noise shows, count
    as much as edges.
    """

    kind = "noise"
    names = ("noise",)
    fitted = ("filters", "offsets", "weights")
    filters: Tensor
    offsets: Tensor
    weights: Tensor

    def fit(self, lesson: Lesson) -> None:
        images, device = lesson.images[:SAMPLE], lesson.classifier.device
        channels, height, width = images.geometry.shape
        size = min(PATCH, height), min(PATCH, width)
        # An odd stride meets JPEG's 8-pixel blocks at every offset.
        stride = int(math.sqrt(len(images) * height * width / SAMPLE_PATCHES)) | 1
        batches = images.tracked("Measuring clean patches")
        found = principal_directions(patches(b.to(device), size, (stride, stride)) for b in batches)
        if len(found.variances) == 0:
            raise ValueError("the clean images are all one flat colour; give real ones")
        # Constant directions are, for one, the colours of grey images given to a colour model.
        quiet = torch.cat([found.whitener[:QUIET], found.constant[:CONSTANT] / ROUNDING_SPREAD])
        texture = found.whitener[len(found.variances) * 2 // 3 :][:TEXTURE]
        filters = torch.cat([quiet, texture])
        self.filters = filters.view(-1, channels, *size).float()
        self.offsets = -(filters @ found.mean).float()

        energies = torch.cat([self._energies(batch.to(device)) for batch in images]).double()
        noise, detail = energies[:, : len(quiet)].mean(1), energies[:, len(quiet) :].mean(1)
        covariance = torch.stack([noise, detail]).cov()
        slope = float((covariance[0, 1] / covariance[1, 1]).nan_to_num(0.0).clamp(0, 2))
        shares = [1 / len(quiet)] * len(quiet) + [-slope / len(texture)] * len(texture)
        self.weights = energies.new_tensor(shares)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        return self._energies(images).double() @ self.weights[:, None]

    def _energies(self, images: Tensor) -> Tensor:
        # cuDNN convolves float32 with 10-bit mantissas by default, which would swamp these filters.
        precision = torch.float64 if images.is_cuda else torch.float32
        outputs = F.conv2d(*(part.to(precision) for part in (images, self.filters, self.offsets)))
        return outputs.square().add_(FLOOR).log_().mean((2, 3))
