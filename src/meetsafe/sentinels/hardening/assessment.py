"""Testing a finished sentinel on unseen images, to say what it is worth and what would help."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.models.classifier import Classifier
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.margins import is_among, margins, merged, supports
from meetsafe.ops.rates import Rate, rate_above_quantile
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.robust import USUAL_SHARE

ALARM_RATES = (0.01, 0.05, 0.1, 0.2)
# The attack takes these steps, as shares of the budget, toward each of the likeliest classes.
STEPS, TARGETS = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1), 2


@dataclass(frozen=True)
class Trial:
    """A network's support for the model's label on clean images, and for wrong labels if attacked.

    Attributes:
        clean: The support of each clean image that a guard could flag.
        agrees: Whether the network gives the model's answer, for each clean image.
        wrong: The most support that the attack won for a wrong class, for each attacked image.
        stands: Whether the network never preferred a wrong class, for each attacked image.
    """

    clean: Tensor
    agrees: Tensor
    wrong: Tensor
    stands: Tensor

    def evasion(self) -> dict[float, Rate]:
        """Return the share of attacks that pass, at each alarm rate that there are images for."""
        return {
            each: rate_above_quantile(self.wrong, self.clean, USUAL_SHARE * each)
            for each in ALARM_RATES
            if each * len(self.clean) >= 1 and len(self.wrong)
        }


def trial(
    network: Classifier, images: ImageSet, labels: Tensor, job: Hardening, attacked: int
) -> Trial:
    """Run the network on all these images, and attack at most `attacked` of them."""

    def logits_of(batch: Tensor) -> Tensor:
        return network(batch + job.smoothing * torch.randn_like(batch) if job.smoothing else batch)

    with torch.no_grad():
        logits = torch.cat([logits_of(batch).cpu() for batch in images])
    together, column_of = merged(logits, job.harmless)
    clean = supports(logits, harmless=job.harmless).gather(1, labels[:, None])[:, 0]
    wanted = torch.arange(logits.shape[1]) != labels[:, None]
    if job.harmless:
        is_harmless = is_among(labels, job.harmless)
        # The harmless classes all have one support, so the first stands for them.
        wanted = (torch.arange(logits.shape[1]) == job.harmless[0]) & ~is_harmless[:, None]
        clean = clean[is_harmless]
    rows = wanted.any(1).nonzero()[:attacked, 0]
    count = min(TARGETS, int(wanted.sum(1).max()))
    targets = logits.masked_fill(~wanted, -torch.inf)[rows].topk(count).indices
    found, done = [torch.empty(2, 0)], 0
    for batch in images[rows.numpy()].tracked("Testing"):
        own, done = targets[done : done + len(batch)], done + len(batch)
        attack = partial(_attack, logits_of, batch.to(network.device), job)
        found.append(torch.stack([attack(each) for each in own.T]).amax(0))
    wrong, lead = torch.cat(found, 1)
    return Trial(clean, together.argmax(1) == column_of[labels], wrong, lead < 0)


@torch.enable_grad()
def _attack(
    logits_of: Callable[[Tensor], Tensor], clean: Tensor, job: Hardening, targets: Tensor
) -> Tensor:
    """Return the most support, and the largest logit margin, that each image's target reaches."""
    point, column, seen = clean, targets[:, None].to(clean.device), []
    for step in (*STEPS, 0):
        logits = logits_of(leaf := point.detach().requires_grad_(step > 0))
        support = supports(logits, harmless=job.harmless).gather(1, column)[:, 0]
        margin = margins(logits, job.harmless).gather(1, column)[:, 0]
        seen.append(torch.stack([support, margin]).detach().cpu())
        if step:
            direction = job.budget.steepest(gradient_of(support, leaf))
            point = job.budget.project(point + step * job.budget.eps * direction, clean)
    return torch.stack(seen).amax(0)
