"""The attacker's goal, the losses that lead to it, and the rule for success."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meetsafe.attacks.objective import Response
from meetsafe.ops.margins import margin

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
    """

    labels: Tensor
    targets: Tensor | None = None
    confidence: float = 0.0

    def __getitem__(self, rows: Tensor | slice) -> Self:
        targets = None if self.targets is None else self.targets[rows]
        return replace(self, labels=self.labels[rows], targets=targets)

    def to(self, device: torch.device) -> Self:
        targets = None if self.targets is None else self.targets.to(device)
        return replace(self, labels=self.labels.to(device), targets=targets)

    def is_met(self, label: Tensor, flagged: Tensor) -> Tensor:
        """Apply the rule for success.

        Args:
            label: The predicted class of each image.
            flagged: Whether the guard flagged each image.

        Returns:
            Whether each image has a class that the attacker wants, and no flag.
        """
        return ~flagged & (label != self.labels if self.targets is None else label == self.targets)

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
        """Return the target, or else the wrong class with the highest logit."""
        if self.targets is not None:
            return self.targets
        return logits.scatter(1, self.labels[:, None], -torch.inf).argmax(1)

    def margin(self, logits: Tensor) -> Tensor:
        """Measure how well the classifier is fooled.

        Args:
            logits: The logits, shaped (N, classes).

        Returns:
            Each image's logit margin towards the goal. It is negative until the model is fooled.
        """
        if self.targets is None:
            return -margin(logits, self.labels)
        return margin(logits, self.targets)

    def log_odds(self, logits: Tensor) -> Tensor:
        """Return the log-odds that the classifier is fooled.

        Cross-entropy is its softplus, so the two gradients point the same way. This one does not
        round to zero on confident images.
        """
        column = (self.labels if self.targets is None else self.targets)[:, None]
        odds = logits.scatter(1, column, -torch.inf).logsumexp(1) - logits.gather(1, column)[:, 0]
        return odds if self.targets is None else -odds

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
