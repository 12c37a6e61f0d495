"""Which images an audit measures false alarms on, which it attacks, and which the attacker gets."""

import numpy as np
import torch
from torch import Tensor

from meetsafe.auditing.own_copy import FEWEST_IMAGES, MOST_LARGE_IMAGES, MOST_SMALL_IMAGES
from meetsafe.auditing.stopping import Clock
from meetsafe.auditing.trials import is_small
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.split import unseen_by
from meetsafe.guard.verdict import Verdict
from meetsafe.support.feedback import progress, short_list
from meetsafe.team import Team

CLEAN_SMALL_IMAGES, CLEAN_LARGE_IMAGES = 5000, 1000
# Clean images are judged in parts of this size, until this share of the audit's time is gone.
PART, CLEAN_TIME = 200, 0.1


def unseen(judge: Judge, images: ImageSet, seed: int) -> UniqueImages:
    """Return the distinct images that no network trained on, in a seeded order."""
    distinct, calibration = UniqueImages.of(images, seed), judge.scorer.calibration
    seen = torch.isin(distinct.hashes, torch.cat([calibration.learned, calibration.held_out]))
    if seen.any():
        names = short_list(map(images.name, sorted(distinct.images.rows[seen.numpy()])))
        raise ValueError(
            f"the guard was fitted on {int(seen.sum()):,} of these images ({names}), which would "
            "flatter it; audit on images that it has not seen"
        )
    if len(distinct := unseen_by(distinct, judge.scorer.classifiers)) == 0:
        raise ValueError("no image is left that can be read and that the model never trained on")
    return distinct


def clean_verdicts(judge: Judge, images: ImageSet, clock: Clock, team: Team) -> Verdict:
    """Judge the first images, as many as their size and the time allow."""
    images = images[: CLEAN_SMALL_IMAGES if is_small(images.geometry) else CLEAN_LARGE_IMAGES]
    parts = []
    with progress("Judging clean images", len(images)) as advance:
        for start in range(0, len(images), PART):
            parts.append(judge.verdicts(images[start : start + PART]))
            advance(len(parts[-1].label))
            if clock.used(team) > CLEAN_TIME:
                break
    return Verdict.joined(parts, "cpu")


def victims(judge: Judge, images: ImageSet, labels: Tensor, clean: Verdict, count: int) -> Tensor:
    """Return the places of the first `count` correctly classified images that are not harmless."""
    truth, judged = labels[images.rows], len(clean.label)
    is_wanted = ~torch.isin(truth, torch.tensor(judge.scorer.harmless, dtype=truth.dtype))
    if not is_wanted.any():
        raise ValueError("all these images are of harmless classes; give some of the other classes")
    found = (is_wanted[:judged] & (clean.label == truth[:judged])).nonzero()[:, 0]
    others = judged + is_wanted[judged:].nonzero()[:, 0]
    while len(found) < count and len(others):
        places, others = others[:PART], others[PART:]
        correct = judge.verdicts(images[places.numpy()]).label == truth[places]
        found = torch.cat([found, places[correct]])
    if len(found) == 0:
        raise ValueError("the model classifies none of the images correctly; check the labels")
    return found[:count]


def for_attacker(images: ImageSet, places: Tensor, *, may_take: bool) -> tuple[ImageSet, ImageSet]:
    """Return the images to attack, and the last few images for the attacker's own guard.

    With `may_take`, the attacker gets a quarter of the images even if fewer are then attacked.
    They get none if there would be too few to fit a guard.
    """
    spare = max(len(images) - 1 - int(places[-1]), len(images) // 4 * may_take)
    most = MOST_SMALL_IMAGES if is_small(images.geometry) else MOST_LARGE_IMAGES
    border = len(images) - min(spare, most)
    if spare < FEWEST_IMAGES or places[0] >= border:
        border = len(images)
    return images[np.asarray(places[places < border])], images[border:]
