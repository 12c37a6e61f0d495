"""The detector to use unless you are comparing detectors."""

from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tolerant_tails import TolerantTails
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
    # The second view has two columns. Its last, the drop, is added to the imprint.
    groups = [[0], [1], [2], [3, 4]]
    # What a sentinel misses is mostly the least change to a doubtful image, so the margin counts.
    return Detector(signals, TolerantTails(groups, forgiving=[0, 4], portions=[1, 14, 1, 4]))
