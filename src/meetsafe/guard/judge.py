"""Running a scorer quickly, on a model that its owner may still move or change."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.guard.scorer import Scorer, Scores
from meetsafe.guard.verdict import Verdict
from meetsafe.models.classifier import EXACT, NOT_FINITE, Execution, plain_mode
from meetsafe.models.classifier.identity import checksum, fingerprint

# In float32 and in bfloat16: the shares of the largest logit, and of the clean scores' spread,
# within which rounding could change an answer.
LABEL_SLACK, SCORE_SLACK = (1e-3, 0.05), (2e-3, 0.15)


def judging_execution(scorer: Scorer, *, exact: bool, low_precision: bool = True) -> Execution:
    """Return the fastest way to run this scorer that its signals tolerate."""
    tuned, taps = scorer.detector.tolerates_rounding and not exact, scorer.detector.layers
    return Execution(tuned, low_precision, inference_only=True, taps=taps)


@dataclass(eq=False)
class Judge:
    """Gives verdicts from tuned copies of the networks, and asks the originals about close calls.

    Attributes:
        scorer: The fitted rule.
        name: The detector's name.
        fingerprints: The fingerprint of each of the scorer's classifiers when it was fitted.
        execution: How batches are judged at first.
        findings: What `fit` measured, as plain values for the summary.
    """

    scorer: Scorer
    name: str
    fingerprints: list[str]
    execution: Execution
    findings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._checksums = self._read_weights()

    def __getstate__(self) -> dict[str, Any]:
        # Packed weights cannot be copied or pickled, and are soon made again.
        return vars(self) | {"execution": replace(self.execution, copies={})}

    def check_weights(self) -> None:
        """Follow the networks to another device or type. Raises ValueError if one has changed."""
        current = self._read_weights()
        if current == self._checksums:
            return
        pairs = zip(self.scorer.classifiers, self.fingerprints, strict=True)
        for place, (classifier, expected) in enumerate(pairs):
            if fingerprint(classifier.module) != expected:
                whose = "sentinel" if place else "model"
                raise ValueError(f"the {whose}'s weights changed after fitting; fit a new guard")
        self.scorer.to(self.scorer.classifier.device)
        self._checksums, self.execution = current, replace(self.execution, copies={})

    def _read_weights(self) -> list[object]:
        shared = (each for each in self.scorer.classifiers if not each.model.private)
        return [(each.module_device, checksum(each.module)) for each in shared]

    @plain_mode()
    def verdict(self, pixels: Tensor) -> Verdict:
        """Judge one batch at the model's shape, after `check_weights`."""
        scorer = self.scorer
        copies = [each.run_with(self.execution).copy for each in scorer.classifiers]
        # Inference mode is faster, but it must leave no trace in the user's own modules.
        with torch.inference_mode() if all(copies) else nullcontext():
            found = scorer(pixels, self.execution)
        scores = Scores(*(part.to("cpu", copy=True) for part in found))
        bfloat16 = any(copy.bfloat16 for copy in copies if copy)
        if any(copies) and (close := self._close_calls(scores, bfloat16)).any():
            for part, exact in zip(scores, scorer(pixels[close], EXACT), strict=True):
                part[close] = exact.cpu()
        return Verdict.of(scores, scorer)

    def verdicts(self, images: ImageSet) -> Verdict:
        """Judge every image. Raises ValueError if one cannot be checked."""
        self.check_weights()
        verdict = Verdict.joined([self.verdict(batch) for batch in images], "cpu")
        for row in images.rows[verdict.score.isnan().numpy()]:
            raise ValueError(f"{images.name(row)}: {NOT_FINITE}")
        return verdict

    def _close_calls(self, scores: Scores, bfloat16: bool) -> Tensor:
        """Return where the exact model might give another label or flag. NaN counts as close."""
        calibration = self.scorer.calibration
        first, second = scores.logits.topk(2).values.unbind(1)
        label_is_clear = first - second > LABEL_SLACK[bfloat16] * scores.logits.abs().amax(1)
        distance = (scores.score - calibration.threshold).abs()
        flag_is_clear = distance > SCORE_SLACK[bfloat16] * calibration.spread
        return ~(flag_is_clear & label_is_clear)
