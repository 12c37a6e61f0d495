"""Noise in an image that has the pattern of the model's own gradients."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.noise import LARGE_SIDE, Noise, patch_rows
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.margins import margin
from meetsafe.ops.principal import Principal

PATCH, PATCH_VALUES, FILTERS = 12, 432, 4
GRADIENT_PIXELS, FEWEST_GRADIENTS, MOST_GRADIENTS = 130_000, 8, 128
# White noise with this share of the gradients' variance is added to them, so that the filters are
# defined even if the model gives no gradients.
WHITE = 0.1
# Only guards stored in format 1 have filters for large images, which they apply with this stride.
LARGE_STRIDE = 3


def _gradients(fitting: FittingSet, count: int) -> Iterator[Tensor]:
    """Yield the gradients of clean images' margins, scaled to length 1 unless they are 0."""
    for batch in fitting.images[:count].tracked("Taking gradients"):
        leaf = batch.to(fitting.classifier.device).clone().requires_grad_()
        try:
            with torch.enable_grad():
                trace = fitting.classifier.trace(leaf)
                gradient = gradient_of(margin(trace.logits, trace.label), leaf)
        except RuntimeError:  # A model need not be differentiable to be guarded.
            gradient = torch.zeros_like(batch, device=leaf.device)
        yield F.normalize(gradient.double().flatten(1), eps=1e-100).view(gradient.shape)


class Imprint(Noise):
    """The noise floor in the directions where gradients are strongest relative to clean patches.

    A least-norm attack follows the model's gradients, so it adds little in the direction that
    `Noise` measures. On large images this signal is always 0, because the second view is enough
    there.
    """

    kind = "imprint"
    names = ("imprint",)
    least_worth = 0.0

    def fit(self, fitting: FittingSet) -> None:
        if min(fitting.images.geometry.shape[1:]) <= LARGE_SIDE:
            super().fit(fitting)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        if len(self.filters) == 0:
            return images.new_zeros(images.shape[0], 1)
        return super().forward(images, trace, classifier)

    def patch_side(self, channels: int, image_side: int) -> int:
        return max(2, min(PATCH, image_side // 2, math.isqrt(PATCH_VALUES // channels)))

    def quiet_directions(self, clean: Principal, fitting: FittingSet, side: int) -> Tensor:
        pixels = math.prod(fitting.images.geometry.shape[1:])
        count = min(MOST_GRADIENTS, max(FEWEST_GRADIENTS, GRADIENT_PIXELS // pixels))
        rows = patch_rows(_gradients(fitting, count), count, side)
        products = sum((each.T @ each for each in rows), clean.mean.new_zeros(()))
        shape = (products / products.diagonal().mean()).nan_to_num(0.0)
        shape.diagonal().add_(WHITE)
        strongest = torch.linalg.eigh(clean.whitener @ shape @ clean.whitener.T).eigenvectors
        directions: Tensor = strongest.T[-FILTERS:] @ clean.whitener
        return directions / directions.square().sum().sqrt()

    def stride(self, images: Tensor) -> int:
        return LARGE_STRIDE if min(images.shape[2:]) > LARGE_SIDE else 1
