"""A sentinel: a second classifier that checks the label which the model gave."""

import hashlib
from functools import partial

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.detection.alarm_scale import AlarmScale
from meetsafe.models.classifier import Classifier, Execution, Trace
from meetsafe.ops.margins import DISCOUNT, supports
from meetsafe.sentinels.certificate import DRAWS, REQUIRED, Certifier
from meetsafe.sentinels.objective import SentinelObjective
from meetsafe.support.parts import Part

# Gradients are taken through the same share of this many noisy copies.
GRADIENT_DRAWS = 8


class Sentinel(Part):
    """A classifier over the model's classes that raises an alarm when it doubts the model's label.

    Its *support* for a class is that class's logit margin, less a discount. Its value for an image
    is minus its support for the class that the model predicted.

    Args:
        classifier: The sentinel's network. It takes the same images as the model.
        name: What its flags are called in verdicts.
        smoothing: The deviation of Gaussian noise. If it is above 0, a class has the support that
            48 of 64 noisy copies give it, which lets an audit prove a bound on evasion.
    """

    kind = "given"
    settings = ("name", "smoothing")

    def __init__(self, classifier: Classifier, name: str, smoothing: float = 0.0) -> None:
        super().__init__()
        self.classifier, self.name, self.smoothing = classifier, name, smoothing
        self.scale = AlarmScale()

    def forward(self, images: Tensor, trace: Trace, execution: Execution) -> Tensor:
        """Return the sentinel's value for each image, shaped (N, 1). Higher is more suspicious."""
        return -self.supports(images, execution).gather(1, trace.label[:, None])

    def logits(self, images: Tensor, execution: Execution) -> Tensor:
        return self.classifier.run_with(execution)(images).to(images.device)

    def supports(self, images: Tensor, execution: Execution, discount: float = DISCOUNT) -> Tensor:
        """Return the support for each image and class."""
        if not self.smoothing:
            return supports(self.logits(images, execution), discount)
        draws = GRADIENT_DRAWS if images.requires_grad else DRAWS
        rank, found = draws - draws * REQUIRED // DRAWS + 1, []
        for part in images.split(max(1, self.classifier.batch_size // draws)):
            noise = torch.stack([_noise_for(image, draws) for image in part])
            copies = (part[:, None] + self.smoothing * noise).flatten(0, 1)
            each = supports(self.logits(copies, execution), discount).unflatten(0, (-1, draws))
            found.append(each.kthvalue(rank, 1).values.where(each.isfinite().all(1), torch.nan))
        return torch.cat(found)

    def needed_support(self, threshold: float) -> float:
        """Return the least support that passes, in a guard that flags scores over `threshold`."""
        return -float(self.scale.zero[0] + threshold * self.scale.unit[0])

    def objective(self, needed: float, discount: float = DISCOUNT) -> SentinelObjective:
        """Return the sentinel alone as an objective, which accepts `needed` support or more."""
        passes = DRAWS if self.smoothing else 1
        scores = partial(self.supports, discount=discount)
        return SentinelObjective(self.classifier, scores, needed, passes)

    def certifier(self, threshold: float, budget: Budget) -> Certifier:
        """Return what proves that images cannot evade a guard with this threshold."""
        return Certifier.of(self.logits, self.smoothing, self.needed_support(threshold), budget)


def _noise_for(image: Tensor, draws: int) -> Tensor:
    """Return standard normal noise that the image's bits decide, so that any change redraws it."""
    digest = hashlib.sha256(image.detach().float().cpu().numpy().tobytes()).digest()
    # PyTorch's generator keeps 32 bits of a seed: few enough to search for a chosen noise.
    generator = np.random.default_rng(int.from_bytes(digest, "little"))
    noise = generator.standard_normal((draws, *image.shape), np.float32)
    return torch.from_numpy(noise).to(image.device)
