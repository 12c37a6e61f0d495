"""One batch of images to attack, and the quantities that searches share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.objective import Copies, Objective, Response, Unguarded
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.margins import margin

# A win by less than this share of the largest logit could be undone by another batch's rounding.
SAFE_LEAD = 1e-5
# How far past the boundary, and under each alarm, a search on a guard keeps pushing.
LEAD_HINGE, ALARM_HINGE = 0.1, 0.05
# Without the key, a win must clear the draws' noise by this many deviations to carry over.
NOISE_SAMPLES, NOISE_DEVIATIONS = 4, 2.5


@dataclass(frozen=True)
class Task:
    """Make `objective` accept each image with its target class, or with any but its label.

    Searches run on one of `copies`, in low precision unless `precise`; with none, on the exact
    model. A win needs a logit margin of `confidence`, and alarms `clearance` below their limits.
    Only with `key_known` does a search meet the draws by which a keyed objective judges it.
    """

    objective: Objective
    clean: Tensor
    labels: Tensor
    targets: Tensor | None
    budget: Budget
    generator: torch.Generator
    copies: Copies | None = None
    precise: bool = False
    confidence: float = 0.0
    clearance: Tensor | float = 0.0
    key_known: bool = False

    def __len__(self) -> int:
        return len(self.clean)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, clean=self.clean[rows], labels=self.labels[rows], targets=targets)

    @property
    def guarded(self) -> bool:
        return self.objective.threshold is not None

    def exact(self) -> Self:
        return replace(self, copies=None)

    def unguarded(self) -> Self:
        return replace(self, objective=Unguarded(self.objective.classifier), clearance=0.0)

    @torch.no_grad()
    def as_searched(self) -> Self:
        """The task with only what the attacker knows."""
        if self.key_known or not self.objective.keyed:
            return self
        blind = replace(self, objective=self.objective.redrawn())
        # At the classes predicted, as a win's alarms will be.
        staying = replace(blind.exact(), targets=self.objective.classifier(self.clean).argmax(1))
        responses = [staying.respond(self.clean) for _ in range(NOISE_SAMPLES)]
        leads = torch.stack([self.lead(response.logits) for response in responses])
        alarms = torch.stack([response.alarms for response in responses])
        confidence = self.confidence + float(_allowance(leads))
        return replace(blind, confidence=confidence, clearance=_allowance(alarms))

    def aim(self, logits: Tensor) -> Tensor:
        """The class that the search is heading for."""
        if self.targets is not None:
            return self.targets
        return logits.scatter(1, self.labels[:, None], -torch.inf).argmax(1)

    def lead(self, logits: Tensor) -> Tensor:
        """The logit margin by which the classifier is fooled; negative while it is not."""
        return (
            -margin(logits, self.labels) if self.targets is None else margin(logits, self.targets)
        )

    def log_odds(self, logits: Tensor) -> Tensor:
        """The log-odds of the attacker's goal.

        Cross-entropy is its softplus, so the two gradients point the same way. This one does not
        round to zero on confident images.
        """
        column = (self.labels if self.targets is None else self.targets)[:, None]
        odds = logits.scatter(1, column, -torch.inf).logsumexp(1) - logits.gather(1, column)[:, 0]
        return odds if self.targets is None else -odds

    def shortfalls(self, response: Response) -> tuple[Tensor, Tensor]:
        """How far each image is from fooling the classifier, and from passing the detector."""
        unfooled = (LEAD_HINGE + self.confidence - self.lead(response.logits)).relu()
        return unfooled, (response.alarms + ALARM_HINGE).relu().sum(1)

    def hinge(self, response: Response, weight: float = 1.0) -> Tensor:
        """Rises to 0 as both goals are met. Going further than needed earns nothing."""
        unfooled, alarmed = self.shortfalls(response)
        return -unfooled - weight * alarmed

    def gain(self, response: Response) -> Tensor:
        """What a search raises unless it has a reason for something else."""
        return self.hinge(response) if self.guarded else self.log_odds(response.logits)

    def fooled(self, logits: Tensor) -> Tensor:
        return self.lead(logits) > self.confidence + SAFE_LEAD * logits.abs().amax(1)

    def won(self, response: Response) -> Tensor:
        return self.fooled(response.logits) & (response.alarms <= 0).all(1)

    def respond(self, images: Tensor) -> Response:
        classifier = self.objective.classifier
        if self.copies is not None:
            classifier = self.copies.get(low_precision=not self.precise)
        logits, alarms = self.objective.respond(images, self.aim, classifier)
        return Response(logits, alarms + self.clearance)

    def confirmed(self, images: Tensor, among: Tensor | None = None) -> Tensor:
        """Which images win on the exact objective, with room for rounding. Others are not run."""
        won = torch.ones_like(self.labels, dtype=torch.bool) if among is None else among.clone()
        if won.any():
            task = self[won].exact()
            won[won.clone()] = task.won(task.respond(images[won]))
        return won

    def ascent(
        self, images: Tensor, gain: Callable[[Response], Tensor] | None = None
    ) -> tuple[Tensor, Response]:
        """The gradient of `gain` at the images, with NaN as 0, and the response there."""
        with torch.enable_grad():
            leaf = images.detach().requires_grad_()
            response = self.respond(leaf)
            gradient = gradient_of((gain or self.gain)(response), leaf)
        return gradient, Response(response.logits.detach(), response.alarms.detach())

    def succeeded(self, images: Tensor) -> Tensor:
        """The exact objective's word on each image."""
        label, rejected = self.objective.decide(images)
        return ~rejected & (label != self.labels if self.targets is None else label == self.targets)


def _allowance(samples: Tensor) -> Tensor:
    """Room for the noise in values shaped (draws, N, ...), pooled over the images."""
    variances = (samples - samples.mean(0)).square().sum(0) / (len(samples) - 1)
    return NOISE_DEVIATIONS * variances.nanmean(0).sqrt().nan_to_num()
