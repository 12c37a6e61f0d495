"""Whitening of whole images (Hendrycks and Gimpel 2017)."""

import math

from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.principal import patches, principal_directions
from meetsafe.ops.utility import best_units

# The decomposition costs the cube of the number of values, so larger images are cropped.
MAX_VALUES = 3072
MAX_SAMPLES = 10_000
# With fewer, the directions that look quietest are only those that the sample happened to miss.
SAMPLES_PER_VALUE = 3


def crop_for(shape: tuple[int, int, int], images: int) -> tuple[tuple[int, int, int], int]:
    """Return the largest crop that this many images can whiten, and how many fit in an image."""
    channels, height, width = shape
    for side in range(max(height, width), 0, -1):
        crop = channels, min(height, side), min(width, side)
        tiles, values = (height // crop[1]) * (width // crop[2]), math.prod(crop)
        if values <= min(MAX_VALUES, images * tiles / SAMPLES_PER_VALUE):
            break
    return crop, tiles


class Whitening(Signal):
    """The variance of an image's whitened coordinates: the paper's H2.

    The `directions` are those of the `pool` with the lowest variance that FGSM moves most. If the
    images are large or few, each is judged by a centre crop, and its tiles serve as samples.
    `literal` follows Algorithm 1 as printed: the leading singular vectors, not centred or scaled.
    """

    kind = "whitening"
    names = ("whitening",)
    tolerates_rounding = True
    fitted = ("centre", "projection")
    memorises = True
    centre: Tensor
    projection: Tensor

    def __init__(self, directions: int = 10, pool: int = 500, literal: bool = False) -> None:
        super().__init__()
        self.directions, self.pool, self.literal = directions, pool, literal

    def fit(self, fitting: FittingSet) -> None:
        shape, tiles = crop_for(fitting.classifier.geometry.shape, len(fitting.images))
        batches = fitting.images[: max(1, MAX_SAMPLES // tiles)].tracked("Whitening")
        rows = (patches(b.to(fitting.classifier.device), shape[1:], shape[1:]) for b in batches)
        found = principal_directions(rows, centred=not self.literal)
        self.centre = found.mean.view(shape)
        if self.literal:
            self.projection = found.directions[-self.directions :]
        else:
            self.projection = found.whitener[: self.pool]
            chosen = best_units(*fitting.paired(self._coordinates), self.directions)
            self.projection = self.projection[chosen]
        if len(self.projection) < 2:
            raise ValueError("the clean images vary too little to whiten; give more varied ones")

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        return self._coordinates(images).var(1, correction=0, keepdim=True)

    def _coordinates(self, images: Tensor) -> Tensor:
        _, height, width = self.centre.shape
        top, left = (images.shape[2] - height) // 2, (images.shape[3] - width) // 2
        crop = images[..., top : top + height, left : left + width]
        return (crop - self.centre).flatten(1) @ self.projection.T
