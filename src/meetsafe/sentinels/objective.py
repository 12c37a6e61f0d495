"""A sentinel alone, as something to attack."""

from collections.abc import Callable

import torch
from torch import Tensor

from meetsafe.attacks.losses import is_among
from meetsafe.attacks.objective import ChooseClass, Objective, Response
from meetsafe.models.classifier import EXACT, Classifier, Execution


class SentinelObjective(Objective):
    """Accepts any class whose support, as `supports` gives it, is at least `threshold`."""

    threshold: float

    def __init__(
        self,
        classifier: Classifier,
        supports: Callable[[Tensor, Execution], Tensor],
        threshold: float,
        passes: int,
    ) -> None:
        self.classifier, self._supports, self.threshold = classifier, supports, threshold
        self.passes, self.robust_part = passes, self

    def class_scores(self, images: Tensor, execution: Execution) -> Tensor:
        return self._supports(images, execution)

    def respond(self, images: Tensor, choose: ChooseClass, execution: Execution) -> Response:
        supports = self._supports(images, execution)
        chosen = choose(supports.detach())[:, None]
        # The chosen class counts as predicted, so that only its support is left to raise.
        logits = torch.zeros_like(supports).scatter(1, chosen, 1.0)
        alarms = self.threshold - supports.gather(1, chosen)
        return Response(logits, alarms, alarms)

    @torch.no_grad()
    def decide(self, images: Tensor) -> tuple[Tensor, Tensor]:
        best = self._supports(images, EXACT).max(1)
        flagged = ~(best.values >= self.threshold)
        if self.harmless:
            flagged &= is_among(best.indices, self.harmless) | best.values.isnan()
        return best.indices, flagged
