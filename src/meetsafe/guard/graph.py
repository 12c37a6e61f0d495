"""A guard as one module, with nothing in it that depends on the batch size."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from meetsafe.data.arrays import RANGE_SLACK
from meetsafe.guard.core import Guard
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.ops.conformal import p_values

OUTPUTS = ("label", "flagged", "p_value", "score")


class Whole(Classifier):
    """Runs each batch in one call, in the layout that it came in."""

    def trace(self, images: Tensor, layers: Collection[str] = ()) -> Trace:
        with self._borrowed():
            outputs = self._pass(images, {n: self._layer(n) for n in layers if n != LOGITS})
        logits = outputs[LOGITS][..., 0]
        return Trace(logits, logits.argmax(1), {name: outputs[name] for name in layers})

    def quick_logits(self, images: Tensor) -> Tensor:
        return self(images)

    def _one_call(self, images: Tensor) -> Tensor:
        return images


class Graph(nn.Module):
    """A graph cannot raise, so an image that cannot be checked is flagged, with NaN scores."""

    clean_scores: Tensor

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        members = [each.variant(Whole, each.model) for each in guard.classifier.members]
        self.classifier, self.rate = members[0], guard.alarm_rate
        self.classifier.sentinel = members[1] if len(members) > 1 else None
        self.networks = nn.ModuleList(member.module for member in members)
        self.detector = guard.detector
        self.register_buffer("clean_scores", guard.calibration.scores.to(self.classifier.device))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        trace, values = self.detector.read(images, self.classifier)
        score = self.detector.head(values).amax(1)
        in_range = ((images - 0.5).abs() <= 0.5 + RANGE_SLACK).flatten(1).all(1)
        checked = in_range & values.isfinite().all(1) & score.isfinite()
        p_value = p_values(score, self.clean_scores).where(checked, torch.nan)
        # The exporter would round a plain number to float32.
        passed = p_value > self.clean_scores.new_tensor([self.rate])
        return trace.label, ~passed, p_value, score.where(checked, torch.nan)
