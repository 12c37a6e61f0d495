"""A robust companion's opinion of the class that the model predicted."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.margins import DISCOUNT, supports

# With smoothing, a class has the support that this many of so many noisy copies give it.
DRAWS, REQUIRED = 64, 48
# The surrogate for gradients: the same share of fewer copies.
GRADIENT_DRAWS = 8


def own_noise(image: Tensor, draws: int) -> Tensor:
    """Standard normal noise that follows from the image's very bits, so any change redraws it."""
    digest = hashlib.sha256(image.detach().float().cpu().numpy().tobytes()).digest()
    # PyTorch's generator keeps 32 bits of a seed: few enough to search for a chosen noise.
    generator = np.random.default_rng(int.from_bytes(digest, "little"))
    noise = generator.standard_normal((draws, *image.shape), np.float32)
    return torch.from_numpy(noise).to(image.device)


class Sentinel(Signal):
    """Minus the sentinel's support for the predicted class: its margin, less a discount.

    With `smoothing`, it judges copies with Gaussian noise of that deviation, which lets an audit
    prove how far an attacker must move an image.
    """

    kind = "sentinel"
    names = ("sentinel",)
    settings = ("smoothing",)
    tolerates_rounding = True

    def __init__(self, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing

    @property
    def passes(self) -> int:
        return DRAWS if self.smoothing else 1

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        return -self.supports(images, classifier).gather(1, trace.label[:, None])

    def supports(
        self, images: Tensor, classifier: Classifier, discount: float = DISCOUNT
    ) -> Tensor:
        """For each image and class."""
        if not self.smoothing:
            return self.bare_supports(images, classifier, discount)
        draws = GRADIENT_DRAWS if images.requires_grad else DRAWS
        rank, found = draws - draws * REQUIRED // DRAWS + 1, []
        for part in images.split(max(1, classifier.batch_size // draws)):
            noise = torch.stack([own_noise(image, draws) for image in part])
            copies = (part[:, None] + self.smoothing * noise).flatten(0, 1)
            each = self.bare_supports(copies, classifier, discount).unflatten(0, (-1, draws))
            found.append(each.kthvalue(rank, 1).values.where(each.isfinite().all(1), torch.nan))
        return torch.cat(found)

    @staticmethod
    def bare_supports(images: Tensor, classifier: Classifier, discount: float = DISCOUNT) -> Tensor:
        assert classifier.sentinel is not None
        return supports(classifier.sentinel.quick_logits(images), discount).to(images.device)
