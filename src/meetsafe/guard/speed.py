"""Judging on a faster copy of the model, and knowing when to ask the model itself."""

from torch import Tensor

from meetsafe.detection.base import Detector
from meetsafe.guard.calibration import Calibration
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.packed import pack_convolutions
from meetsafe.models.classifier.tuned import LowPrecision, Tuned, tuned

# Smaller models gain too little from bfloat16 to be worth its noise.
FEWEST_WEIGHTS = 500_000
# In float32 and in bfloat16: the shares of the largest logit, and of the clean scores' spread,
# within which rounding could change an answer.
LABEL_SLACK, SCORE_SLACK = (1e-3, 0.05), (2e-3, 0.15)


def fast_copy(classifier: Classifier, detector: Detector, *, low_precision: bool) -> Classifier:
    """The classifier itself, if it or the detector must not be hurried."""
    fussy = any(each.is_random or each.mixes_images for each in classifier.members)
    if classifier.exact or fussy or not detector.tolerates_rounding:
        return classifier
    is_large = sum(weight.numel() for weight in classifier.module.parameters()) >= FEWEST_WEIGHTS
    fast = tuned(classifier, detector.layers, low_precision=low_precision and is_large)
    for member in fast.members:
        if isinstance(member, Tuned):
            pack_convolutions(member)
    return fast


def is_private(fast: Classifier) -> bool:
    return all(isinstance(member, Tuned) for member in fast.members)


def close_calls(
    fast: Classifier, logits: Tensor, score: Tensor, calibration: Calibration
) -> Tensor:
    """Where the exact model might give another label or another flag. NaN counts as close."""
    coarse = any(isinstance(each, LowPrecision) for each in fast.members)
    first, second = logits.topk(2).values.unbind(1)
    label_is_clear = first - second > LABEL_SLACK[coarse] * logits.abs().amax(1)
    flag_is_clear = (score - calibration.threshold).abs() > SCORE_SLACK[coarse] * calibration.spread
    return ~(label_is_clear & flag_is_clear)
