"""The detector to use unless you are comparing detectors."""

from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.signals.imprint import Imprint
from meetsafe.detection.signals.margin import LowMargin
from meetsafe.detection.signals.noise import Noise
from meetsafe.detection.signals.second_view import SecondView


def default(view: str = "") -> Detector:
    """Two passes and no labels.

    A large change shows as noise, a small one that barely fools the model leaves a low margin, and
    a small one that fools it well does not survive a second view and leaves an imprint.
    """
    signals = [Noise(), LowMargin(), SecondView(view), Imprint()]
    head = TailMaximum(sums=[["view-drop", "imprint"]], noise_tolerant=["noise", "imprint"])
    # What a sentinel misses is mostly the least change to a doubtful image, so the margin counts.
    return Detector(signals, head, weights={"low-margin": 14, "view-drop+imprint": 4})
