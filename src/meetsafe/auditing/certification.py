"""The audit's proven upper bound on evasion."""

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.guard.scorer import Scorer
from meetsafe.sentinels.certificate import Certifier


def certifier_for(scorer: Scorer, budget: Budget) -> Certifier:
    """Return the certifier of the guard's first smoothed sentinel."""
    for sentinel in scorer.robust_sentinels:
        if sentinel.smoothing:
            return sentinel.certifier(scorer.calibration.threshold, budget)
    raise ValueError(
        "only a guard with a smoothed sentinel can be certified; train one with "
        "`meetsafe harden --norm l2 --smoothing SIGMA`, with SIGMA half of eps or more"
    )


def certified(certifier: Certifier, images: ImageSet, labels: Tensor, run: Run) -> Tensor:
    """Return which images are certified. `labels` has an entry for each row of their source."""

    def compute(part: ImageSet, seed: int) -> Cell:
        generator = torch.Generator().manual_seed(seed)
        pairs = zip(next(iter(part)), labels[part.rows].tolist(), strict=True)
        held = [certifier.holds(*pair, generator, images.batch_size) for pair in pairs]
        return {"held": torch.tensor(held)}

    settings = {"certified": [certifier.samples, certifier.most_hits], "rows": images.rows.tolist()}
    return run.over_batches("Certifying", images, settings, compute)["held"]
