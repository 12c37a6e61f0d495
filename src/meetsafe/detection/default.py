"""The detector to use unless you are comparing detectors."""

from meetsafe.detection.base import Detector
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.signals.imprint import Imprint
from meetsafe.detection.signals.margin import LowMargin
from meetsafe.detection.signals.noise import Noise
from meetsafe.detection.signals.second_view import SecondView


def default(view: str = "") -> Detector:
    """The detector to use unless you are comparing detectors. It needs two passes and no labels.

    A large change shows as noise. A small one that barely fools the model leaves a low margin. A
    small one that fools it well does not survive a second view, and leaves the imprint of the
    model's gradients. On photos, `fit` adds a sentinel from a pretrained backbone, and drops the
    signals that add little to it.

    Args:
        view: The second view: "mirror-shrink", "mirror-shift" or "shift". By default it is the
            most disruptive one that the model's answers on clean images survive.
    """
    signals = [Noise(), LowMargin(), SecondView(view), Imprint()]
    head = TailMaximum(sums=[["view-drop", "imprint"]], noise_tolerant=["noise", "imprint"])
    return Detector(signals, head)
