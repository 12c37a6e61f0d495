"""The attacker's goal, the losses that lead to it, and the rule for success."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.objective import Response
from meetsafe.ops.margins import is_among

# A win by less than this share of the largest logit could be undone by another batch's rounding.
SAFE_MARGIN = 1e-5
# How far past the class boundary, and under each alarm, a search on a guard keeps pushing.
MARGIN_HINGE, ALARM_HINGE = 0.1, 0.05


@dataclass(frozen=True)
class Goal:
    """Get each image accepted as its target class or, with no targets, as any but its label.

    Attributes:
        labels: The true class of each image.
        targets: The class that each image should get, if the attack is targeted.
        confidence: The logit margin that a search must reach.
        allowed: The only classes that count as a win, such as the harmless ones. If it is empty,
            all do. An image whose label is among them has nothing to win.
    """

    labels: Tensor
    targets: Tensor | None = None
    confidence: float = 0.0
    allowed: tuple[int, ...] = ()

    def __getitem__(self, rows: Tensor | slice) -> Self:
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, labels=self.labels[rows], targets=targets)

    def to(self, device: torch.device) -> Self:
        targets = None if self.targets is None else self.targets.to(device)
        return replace(self, labels=self.labels.to(device), targets=targets)

    @property
    def targeted(self) -> bool:
        """Whether only some of the wrong classes count as a win."""
        return self.targets is not None or bool(self.allowed)

    @property
    def possible(self) -> Tensor:
        """Whether each image has something to win."""
        return ~is_among(self.labels, self.allowed)

    def wanted(self, logits: Tensor) -> Tensor:
        """Return a mask, shaped like the logits, of the classes that the search aims at."""
        classes = torch.arange(logits.shape[1], device=logits.device)
        if self.targets is not None:
            return classes == self.targets[:, None]
        if self.allowed:
            return is_among(classes, self.allowed).expand_as(logits)
        return classes != self.labels[:, None]

    def split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of the wanted classes and of the others, each with -inf elsewhere."""
        wanted = self.wanted(logits)
        return logits.masked_fill(~wanted, -torch.inf), logits.masked_fill(wanted, -torch.inf)

    def ranked(self, scores: Tensor, most: int) -> Tensor:
        """Return each image's wanted classes in falling order of score, up to `most` of them."""
        count = 1 if self.targets is not None else len(self.allowed) or scores.shape[1] - 1
        return self.split(scores.nan_to_num())[0].topk(min(most, count)).indices

    def is_met(self, label: Tensor, flagged: Tensor) -> Tensor:
        """Apply the rule for success.

        Args:
            label: The predicted class of each image.
            flagged: Whether the guard flagged each image.

        Returns:
            Whether each image has a class that the attacker wants, and no flag.
        """
        met = ~flagged & (label != self.labels if self.targets is None else label == self.targets)
        return met & is_among(label, self.allowed) & self.possible if self.allowed else met

    def won(self, response: Response) -> Tensor:
        """Check for success, with the confidence asked for and with room for rounding.

        Args:
            response: What `Task.respond` returned.

        Returns:
            Whether each image fools the classifier and raises no alarm.
        """
        flagged = ~(response.alarms <= 0).all(1)
        return self.is_met(response.logits.argmax(1), flagged) & self.fooled(response.logits)

    def fooled(self, logits: Tensor) -> Tensor:
        """Whether the classifier is fooled by a safe margin, whatever the alarms say."""
        return self.margin(logits) > self.confidence + SAFE_MARGIN * logits.abs().amax(1)

    def wanted_class(self, logits: Tensor) -> Tensor:
        """Return the target, or else the wanted class with the highest logit."""
        if self.targets is not None:
            return self.targets
        return self.split(logits)[0].argmax(1)

    def margin(self, logits: Tensor) -> Tensor:
        """Measure how well the classifier is fooled.

        Args:
            logits: The logits, shaped (N, classes).

        Returns:
            Each image's logit margin towards the goal. It is negative until the model is fooled.
        """
        wanted, others = self.split(logits)
        return wanted.amax(1) - others.amax(1)

    def log_odds(self, logits: Tensor) -> Tensor:
        """Return the log-odds that the classifier is fooled.

        Cross-entropy is its softplus, so the two gradients point the same way. This one does not
        round to zero on confident images.
        """
        wanted, others = self.split(logits)
        return wanted.logsumexp(1) - others.logsumexp(1)

    def shortfalls(self, response: Response) -> tuple[Tensor, Tensor]:
        """Return how far each image is from fooling the classifier, and from passing the guard."""
        unfooled = (MARGIN_HINGE + self.confidence - self.margin(response.logits)).relu()
        return unfooled, (response.alarms + ALARM_HINGE).relu().sum(1)

    def hinge(self, response: Response, weight: float = 1.0) -> Tensor:
        """Return minus the two shortfalls. Going further than needed earns nothing."""
        unfooled, alarmed = self.shortfalls(response)
        return -unfooled - weight * alarmed

    def gain(self, response: Response) -> Tensor:
        """Compute the value that most searches raise.

        Args:
            response: What `Task.respond` returned.

        Returns:
            One value for each image: `hinge` on a guard, and otherwise `log_odds`.
        """
        return self.hinge(response) if response.alarms.shape[1] else self.log_odds(response.logits)
