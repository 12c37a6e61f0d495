"""The held-out clean scores that turn a score into a p-value."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from meetsafe.detection.heads.tail_maximum import TAIL
from meetsafe.ops.conformal import alarm_ranks


@dataclass(frozen=True)
class Calibration:
    """The alarm rate, and the clean images that it was set on.

    Attributes:
        rate: The share of clean images that may be flagged.
        scores: The scores of the held-out images, sorted.
        held_out: The hashes of those images.
        learned: The hashes of the images that the rest of the guard was fitted on.
    """

    rate: float
    scores: Tensor
    held_out: Tensor
    learned: Tensor

    @cached_property
    def threshold(self) -> float:
        """An image is flagged exactly when its score is above this."""
        return float(self.scores[-alarm_ranks(self.rate, len(self.scores))])

    @cached_property
    def spread(self) -> float:
        """The width of the clean scores' upper tail."""
        low, high = (float(self.scores[int(share * len(self.scores))]) for share in TAIL)
        return high - low
