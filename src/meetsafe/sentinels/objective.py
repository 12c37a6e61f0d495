"""A sentinel alone, as something to attack."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meetsafe.attacks.objective import ChooseClass, Objective, Response
from meetsafe.models.classifier import EXACT, Classifier, Execution
from meetsafe.ops.margins import is_among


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

    @staticmethod
    def all_of(parts: Sequence["SentinelObjective"]) -> "SentinelObjective":
        """Return the objective that accepts a class only if each of these does."""

        def least_slack(images: Tensor, execution: Execution) -> Tensor:
            each = [part.class_scores(images, execution) - part.threshold for part in parts]
            return torch.stack(each).amin(0)

        return SentinelObjective(
            parts[0].classifier, least_slack, 0.0, sum(p.passes for p in parts)
        )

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
