"""A proven upper bound on evasion, for a guard whose sentinel is smoothed."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.detection.signals.sentinel import DRAWS, REQUIRED, Sentinel
from meetsafe.guard.core import Guard
from meetsafe.models.classifier.tuned import tuned
from meetsafe.ops.certificates import Vote, most_hits

# A certified image's attacked copy passes with at most this chance; sampling errs with this risk.
CHANCE, RISK = 1e-6, 1e-3
# Enough samples that an image at the very limit would have this many accepted.
EXPECTED_HITS, FEWEST_SAMPLES, MOST_SAMPLES = 60, 1000, 100_000
# Room for the rounding by which two runs of the sentinel differ.
ROUNDING = 1e-3


@dataclass(frozen=True)
class Certifier:
    """An image is certified if, of `samples` noisy copies, no wrong class gets over `most_hits`."""

    guard: Guard
    smoothing: float
    needed: float
    samples: int
    most_hits: int

    @classmethod
    def of(cls, guard: Guard, budget: Budget) -> Self:
        sentinel, backing = guard.detector.sentinel, guard.bottleneck
        if sentinel is None or backing is None or not sentinel.smoothing:
            raise ValueError(
                "only a guard with a smoothed sentinel can be certified; train one with "
                "`meetsafe harden --norm l2 --smoothing SIGMA`, with SIGMA half of eps or more"
            )
        if budget.norm != "l2":
            raise ValueError("certificates are for l2 budgets; give norm l2")
        share = Vote(DRAWS, REQUIRED).safe_share(budget.eps / sentinel.smoothing, CHANCE)
        samples = max(
            FEWEST_SAMPLES, math.ceil(min(MOST_SAMPLES, EXPECTED_HITS / (share + 1e-300)))
        )
        if (allowed := most_hits(samples, share, RISK)) < 0:
            raise ValueError(
                f"smoothing of {sentinel.smoothing:g} can certify nothing at {budget}; it should "
                "be at least a third of eps"
            )
        return cls(guard, sentinel.smoothing, backing.threshold - ROUNDING, samples, allowed)

    @torch.no_grad()
    def certified(self, images: ImageSet, labels: Tensor, run: Run) -> Tensor:
        """`labels` has an entry for each row of the images' source."""
        classifier = tuned(self.guard.classifier, low_precision=False)

        def holds(image: Tensor, label: int, generator: torch.Generator) -> bool:
            hits = torch.zeros(classifier.classes.count, dtype=torch.long)
            for draws in map(len, torch.empty(self.samples).split(classifier.batch_size)):
                noise = self.smoothing * torch.randn(draws, *image.shape, generator=generator)
                refused = Sentinel.bare_supports(image + noise, classifier) < self.needed
                hits += (~refused).sum(0)
                hits[label] = 0
                if hits.max() > self.most_hits:
                    return False
            return True

        def compute(part: ImageSet, seed: int) -> Cell:
            generator = torch.Generator().manual_seed(seed)
            pairs = zip(next(iter(part)), labels[part.rows].tolist(), strict=True)
            return {
                "held": torch.tensor([holds(image, label, generator) for image, label in pairs])
            }

        settings = {"certified": [self.samples, self.most_hits]}
        return run.over_batches("Certifying", images, settings, compute)["held"]
