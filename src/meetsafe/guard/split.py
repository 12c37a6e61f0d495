"""Dividing clean images between fitting and calibration."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from meetsafe.data.distinct import UniqueImages
from meetsafe.data.hashes import image_hashes
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier import Classifier, Execution
from meetsafe.ops.conformal import alarm_ranks, images_needed


def parse_share(share: float | str, name: str) -> float:
    """Read a share from 0 to 1, written as 0.05 or "5%"."""
    try:
        # Replacing "%" by "e-2" gives exactly the same float as the decimal form; dividing may not.
        value = float(re.sub(r"\s*%\s*$", "e-2", share) if isinstance(share, str) else share)
    except (ValueError, TypeError):
        value = np.nan
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must lie between 0 and 1, written as 0.05 or 5%; got {share!r}")
    return value


def parse_rate(rate: float | str) -> float:
    value = parse_share(rate, "the alarm rate")
    if value in (0, 1):
        raise ValueError(f"the alarm rate must be above 0 and below 1, such as 5%; got {rate!r}")
    return value


def flaggable(scorer: Scorer, execution: Execution, images: UniqueImages) -> NDArray[np.bool_]:
    """Return which images get a label with which they can be flagged."""
    if not scorer.harmless:
        return np.ones(len(images), bool)
    return scorer.can_flag(scorer.classifier.run_with(execution).predict(images.images)).numpy()


def divided(
    images: UniqueImages, counted: NDArray[np.bool_], rate: float, fewest: int, most: int
) -> tuple[UniqueImages, UniqueImages]:
    """Split the `counted` images as `UniqueImages.split` does. The others only go to fitting."""
    if counted.all():
        return images.split(rate, fewest, most)
    try:
        affordable = _most_learned(int(counted.sum()), rate, fewest, most)
        learned, held_out = images[counted].split(rate, fewest, affordable)
    except ValueError as error:
        raise ValueError(
            f"only images that the model gives a harmless label count here, and {error}"
        ) from error
    others = images[~counted].hashes[: max(len(learned), min(most, len(images) // 2))]
    return images[torch.isin(images.hashes, torch.cat([learned.hashes, others])).numpy()], held_out


def _most_learned(count: int, rate: float, fewest: int, most: int) -> int:
    """Leave enough of a few images for calibration that the whole alarm rate is used.

    At 5%, 49 held-out images give a rate of only 2/50, and 59 give 3/60. The rest of the rate would
    be lost to attackers, as a more lenient threshold.
    """
    usual = min(most, count // 2)
    next_rank = alarm_ranks(rate, max(0, count - usual - 1)) + 1
    learned = count - images_needed(rate, next_rank)
    return learned if learned >= fewest else usual


def unseen_by(distinct: UniqueImages, classifiers: Sequence[Classifier]) -> UniqueImages:
    """Leave out the images that the model or a sentinel is known to have trained on."""
    for place, model in enumerate(each.model for each in classifiers):
        if (known := model.trained_on) is None:
            continue
        if place and model.geometry and model.geometry != distinct.images.geometry and distinct:
            at_its_size = replace(distinct.images, geometry=model.geometry)
            seen = torch.isin(torch.cat([image_hashes(batch) for batch in at_its_size]), known)
            known = torch.cat([known, distinct.hashes[seen]])
        whose = "sentinel" if place else "model"
        distinct = distinct.without(known, f"the {whose} trained on, since they look too easy")
    return distinct
