"""A sentinel from a robust network that the user gives, such as one that `harden` trained."""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import Classifier, Execution, Trace
from meetsafe.models.classifier.setup import wrap_sentinel
from meetsafe.ops.margins import agreement, merged, supports
from meetsafe.sentinels.base import Request, Sentinel
from meetsafe.sentinels.certificate import DRAWS, REQUIRED, Certifier
from meetsafe.sentinels.objective import SentinelObjective
from meetsafe.support.feedback import warn

# Gradients are taken through the same share of this many noisy copies.
GRADIENT_DRAWS = 8
LEAST_AGREEMENT = 0.5
# The share of the alarm rate that a good robust sentinel gets in a guard.
USUAL_SHARE = 0.93

# From logits and the harmless classes to a score for each class.
Rule = Callable[[Tensor, Sequence[int]], Tensor]


def checked_smoothing(smoothing: float) -> float:
    if not isinstance(smoothing, Real) or not 0 <= float(smoothing) < math.inf:
        raise ValueError(f"smoothing must be a number of at least 0, not {smoothing!r}")
    return float(smoothing)


class RobustSentinel(Sentinel):
    """A robust classifier over the model's classes. It resists an attacker who knows the guard.

    Its *support* for a class is that class's logit margin less a discount, or its log-odds if there
    are harmless classes. Its value for an image is minus its support for the model's class.

    Attributes:
        smoothing: The deviation of Gaussian noise. If it is above 0, a class has the support that
            48 of 64 noisy copies give it, which lets an audit prove a bound on evasion.
    """

    kind = "robust"
    argument = "sentinel"
    settings = ("name", "harmless", "smoothing")

    def __init__(
        self,
        classifier: Classifier,
        name: str,
        harmless: Sequence[int] = (),
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(classifier, name, harmless)
        self.smoothing = smoothing

    @classmethod
    def build(cls, request: Request) -> list[Self]:
        """Return one for each given network. They are named "sentinel", "sentinel-2" and so on."""
        built = []
        for number, network in enumerate(request.sentinels, 1):
            classifier = wrap_sentinel(network, request.guarded, request.source, **request.options)
            noise = classifier.model.smoothing if request.smoothing is None else request.smoothing
            name = "sentinel" if number == 1 else f"sentinel-{number}"
            built.append(cls(classifier, name, request.harmless, checked_smoothing(noise)))
        return built

    def fit(self, images: ImageSet, logits: Tensor, execution: Execution) -> Tensor:
        batches = images.tracked("Running the sentinel")
        found = torch.cat([self.supports(b.to(logits.device), execution) for b in batches])
        labels = logits.argmax(1)
        together, column_of = merged(found, self.harmless, torch.amax)
        self.agreement = agreement(together, column_of[labels])
        if self.agreement < LEAST_AGREEMENT:
            warn(
                f"the sentinel gives the model's answer on only {self.agreement:.0%} of the "
                "images, so it will stop little; check its class order, input size, mean and std"
            )
        return -found.gather(1, labels[:, None])

    def class_scores(self, images: Tensor, execution: Execution) -> Tensor:
        return self.supports(images, execution)

    def forward(self, scores: Tensor, trace: Trace) -> Tensor:
        return -scores.gather(1, trace.label[:, None])

    def objective(self, needed: float, rule: Rule = supports) -> SentinelObjective:
        """Return the sentinel alone as an objective, which accepts `needed` support or more."""
        passes = DRAWS if self.smoothing else 1
        scores = partial(self.supports, rule=rule)
        return SentinelObjective(self.classifier, scores, needed, passes)

    def supports(self, images: Tensor, execution: Execution, rule: Rule = supports) -> Tensor:
        """Return the support for each image and class."""
        if not self.smoothing:
            return rule(self.outputs(images, execution), self.harmless)
        draws = GRADIENT_DRAWS if images.requires_grad else DRAWS
        rank, found = draws - draws * REQUIRED // DRAWS + 1, []
        for part in images.split(max(1, self.classifier.batch_size // draws)):
            noise = torch.stack([_noise_for(image, draws) for image in part])
            copies = (part[:, None] + self.smoothing * noise).flatten(0, 1)
            each = rule(self.outputs(copies, execution), self.harmless)
            each = each.unflatten(0, (-1, draws))
            found.append(each.kthvalue(rank, 1).values.where(each.isfinite().all(1), torch.nan))
        return torch.cat(found)

    def needed_support(self, threshold: float) -> float:
        """Return the least support that passes, in a guard that flags scores over `threshold`."""
        return -float(self.scale.zero[0] + threshold * self.scale.unit[0])

    def certifier(self, threshold: float, budget: Budget) -> Certifier:
        """Return what proves that images cannot evade a guard with this threshold."""
        needed = self.needed_support(threshold)
        return Certifier.of(self.outputs, self.smoothing, needed, budget, self.harmless)


def _noise_for(image: Tensor, draws: int) -> Tensor:
    """Return standard normal noise that the image's bits decide, so that any change redraws it."""
    digest = hashlib.sha256(image.detach().float().cpu().numpy().tobytes()).digest()
    # PyTorch's generator keeps 32 bits of a seed: few enough to search for a chosen noise.
    generator = np.random.default_rng(int.from_bytes(digest, "little"))
    noise = generator.standard_normal((draws, *image.shape), np.float32)
    return torch.from_numpy(noise).to(image.device)
