"""The held-out clean scores that turn a score into a p-value."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch import Tensor

from meetsafe.data.distinct import Distinct
from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tail_maximum import TAIL
from meetsafe.models.classifier import Classifier
from meetsafe.ops.conformal import alarm_ranks


@dataclass(frozen=True)
class Calibration:
    """Sorted `scores` of the images hashed in `held_out`. The detector saw those in `learned`."""

    rate: float
    scores: Tensor
    held_out: Tensor
    learned: Tensor

    @classmethod
    def measure(
        cls,
        classifier: Classifier,
        detector: Detector,
        held_out: Distinct,
        learned: Tensor,
        rate: float,
    ) -> Self:
        values = detector.measure_all(classifier, held_out.images, "Calibrating")
        return cls(
            rate, detector.head(values).amax(1).sort().values.cpu(), held_out.hashes, learned
        )

    @cached_property
    def threshold(self) -> float:
        return float(self.scores[-alarm_ranks(self.rate, len(self.scores))])

    @cached_property
    def spread(self) -> float:
        """The width of the clean scores' upper tail."""
        low, high = (float(self.scores[int(share * len(self.scores))]) for share in TAIL)
        return high - low
