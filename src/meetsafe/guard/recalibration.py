"""Moving a guard to clean images from a new source."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.detection.base import MAX_HEAD_IMAGES
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.drift import LEAST_RATIO, fewest_suspicious
from meetsafe.guard.fitting import calibrate, fit_alarms
from meetsafe.guard.judge import Judge
from meetsafe.guard.split import flaggable, unseen_by
from meetsafe.models.classifier import plain_mode
from meetsafe.ops.conformal import alarm_ranks

# Images from the old source are refused with at most this chance, at each of four levels.
RISK = 1e-3


@plain_mode()
def recalibrated(judge: Judge, images: ImageSet, rate: float, *, force: bool) -> Judge:
    """Return a new judge for these images. The old one is left as it was."""
    judge.check_weights()
    old, networks = judge.scorer, judge.scorer.classifiers
    fresh = unseen_by(UniqueImages.of(images, old.classifier.seed), networks)
    fresh = fresh.without(old.calibration.learned, "the detector was fitted on")
    fresh = fresh[flaggable(old, judge.execution, fresh)]
    for_head, held_out = fresh.split(rate, 0, MAX_HEAD_IMAGES)
    if len(for_head) < old.detector.head.refit_images:
        for_head, held_out = fresh.split(rate, 0, 0)
    head_values, values = (
        old.measure_all(each.images, judge.execution, "Recalibrating")
        for each in (for_head, held_out)
    )
    if not force:
        scores = old.alarms(torch.cat([head_values, values])).amax(1).cpu()
        _refuse_suspicious(scores, old.calibration, rate)
    # The memo keeps the networks themselves from being copied.
    scorer = copy.deepcopy(old, {id(network): network for network in networks})
    if len(for_head):
        fit_alarms(scorer, judge.execution, for_head.images, head_values, rate)
    learned = torch.cat([old.calibration.learned, for_head.hashes])
    calibrate(scorer, values, rate, held_out.hashes, learned)
    return replace(judge, scorer=scorer, findings={})


def _refuse_suspicious(scores: Tensor, old: Calibration, new_rate: float) -> None:
    """Refuse if far too many scores are above the threshold, or above a level further out.

    The further levels find a few attacked images among many clean ones. As few as the alarm rate
    allows would lift the threshold to their own level.
    """
    count, held_out = len(scores), len(old.scores)
    top = alarm_ranks(old.rate, held_out)
    for ranks in (top, -(-top // 3), -(-top // 10), 1):
        above, expected = int((scores > old.scores[-ranks]).sum()), count * ranks / (held_out + 1)
        matters = max(LEAST_RATIO * expected, count * new_rate / LEAST_RATIO)
        if above >= max(matters, fewest_suspicious(count, ranks, held_out, RISK)):
            raise ValueError(
                f"the guard flags {int((scores > old.threshold).sum()):,} of these {count:,} "
                f"images, and {int((scores > old.scores[-1]).sum()):,} score above all its clean "
                f"ones; about {count * old.rate:,.1f} flags are expected. If they are attacked, "
                "recalibrating would teach the guard to pass the attack. If you know them to be "
                "clean images from a new source, give force=True (--force)"
            )
