"""A proof that an image cannot evade a smoothed sentinel. docs/threat-model.md has the theorem."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.models.classifier import Execution, plain_mode
from meetsafe.ops.certificates import Vote, most_hits
from meetsafe.ops.margins import supports

# With smoothing, a class has the support that this many of so many noisy copies give it.
DRAWS, REQUIRED = 64, 48
# A certified image's attacked copy passes with at most this chance; sampling errs with this risk.
CHANCE, RISK = 1e-6, 1e-3
# There are enough samples that an image at the very limit would have this many accepted.
EXPECTED_HITS, FEWEST_SAMPLES, MOST_SAMPLES = 60, 1000, 100_000
# This is room for the rounding by which two runs of the sentinel differ.
ROUNDING = 1e-3

Logits = Callable[[Tensor, Execution], Tensor]


@dataclass(frozen=True)
class Certifier:
    """Certifies an image if no wrong class is accepted on over `most_hits` of its noisy copies."""

    logits: Logits
    smoothing: float
    needed: float
    samples: int
    most_hits: int
    harmless: tuple[int, ...] = ()
    execution: Execution = field(default_factory=lambda: Execution(tuned=True))

    @classmethod
    def of(
        cls,
        logits: Logits,
        smoothing: float,
        needed: float,
        budget: Budget,
        harmless: tuple[int, ...] = (),
    ) -> Self:
        if budget.norm != "l2":
            raise ValueError("certificates are for l2 budgets; give norm l2")
        share = Vote(DRAWS, REQUIRED).safe_share(budget.eps / smoothing, CHANCE)
        wanted = math.ceil(min(MOST_SAMPLES, EXPECTED_HITS / (share + 1e-300)))
        samples = max(FEWEST_SAMPLES, wanted)
        if (allowed := most_hits(samples, share, RISK)) < 0:
            raise ValueError(
                f"smoothing of {smoothing:g} can certify nothing at {budget}; it should "
                "be at least a third of eps"
            )
        return cls(logits, smoothing, needed - ROUNDING, samples, allowed, harmless)

    @plain_mode()
    def holds(self, image: Tensor, label: int, generator: torch.Generator, batch_size: int) -> bool:
        """Whether the image is certified. Sampling stops as soon as it cannot be."""
        hits = torch.zeros((), dtype=torch.long)
        for draws in map(len, torch.empty(self.samples).split(batch_size)):
            noise = self.smoothing * torch.randn(draws, *image.shape, generator=generator)
            logits = self.logits(image.cpu() + noise, self.execution)
            refused = supports(logits, harmless=self.harmless) < self.needed
            hits = hits + (~refused).sum(0)
            hits[label] = 0
            if hits[list(self.harmless) or slice(None)].max() > self.most_hits:
                return False
        return True
