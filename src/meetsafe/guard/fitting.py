"""From a classifier and clean images to a fitted guard."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Labels
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.judge import Judge, judging_execution
from meetsafe.guard.measuring import attacked_values, chosen_parts
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.split import divided, flaggable, unseen_by
from meetsafe.models.classifier import Execution, plain_mode
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.ops.rates import rate as share_of

ACCURACY_SAMPLE = 1000


@plain_mode()
def fit_guard(
    scorer: Scorer,
    images: ImageSet,
    name: str,
    rate: float,
    labels: Labels | None = None,
    *,
    exact: bool = False,
    keep_all: bool = False,
) -> Judge:
    """Fit and calibrate a new scorer. Labels only check that model and images belong together.

    With `keep_all`, no attacks are tried, so no part is dropped.
    """
    classifier, detector = scorer.classifier, scorer.detector
    distinct = unseen_by(UniqueImages.of(images, classifier.seed), scorer.classifiers)
    fast, findings = judging_execution(scorer, exact=exact), dict[str, Any]()
    counted = flaggable(scorer, fast, distinct)
    learned, held_out = divided(distinct, counted, rate, *detector.image_range)
    if labels is not None:
        sample = distinct.images[:ACCURACY_SAMPLE]
        predicted = classifier.run_with(fast).predict(sample)
        labels.note_absent(classifier.classes)
        labels[sample.rows].check_against(predicted, classifier.classes)
        findings["accuracy"] = share_of(predicted == labels.indices[sample.rows])
    generator = torch.Generator().manual_seed(classifier.seed)
    for_head = detector.fit_signals(FittingSet(classifier, learned.images, generator, fast))
    if detector.layers:  # They are known only now, and tuning must leave them as they are.
        fast = judging_execution(scorer, exact=exact)
    counted = np.isin(for_head.rows, distinct.images.rows[counted])
    if scorer.sentinels:
        scorer = _with_sentinels(scorer, fast, for_head, counted, rate, findings, exact, keep_all)
    else:
        for_head = for_head[counted]
        values = scorer.measure_all(for_head, fast, "Fitting the score")
        fit_alarms(scorer, fast, for_head, values, rate)
    values = scorer.measure_all(held_out.images, fast, "Calibrating")
    calibrate(scorer, values, rate, held_out.hashes, learned.hashes)
    fingerprints = [fingerprint(each.module) for each in scorer.classifiers]
    return Judge(scorer, name, fingerprints, fast, findings)


def _with_sentinels(
    scorer: Scorer,
    fast: Execution,
    images: ImageSet,
    counted: NDArray[np.bool_],
    rate: float,
    findings: dict[str, Any],
    exact: bool,
    keep_all: bool,
) -> Scorer:
    """Fit the sentinels and the head, and return the parts that help, each with its share.

    Sentinels learn from all the images, but alarms are scaled on those that are `counted`.
    """
    alone = Scorer(scorer.classifier, scorer.detector)
    own, logits = alone.measure_with_logits(images, fast, "Fitting the score")
    values = torch.cat([own, *(each.fit(images, logits, fast) for each in scorer.sentinels)], 1)
    victims = np.flatnonzero(~counted if scorer.harmless else counted)
    attacked = {} if keep_all else attacked_values(scorer, images, victims, fast, exact=exact)
    images, values = images[counted], values[torch.from_numpy(counted)]
    clean = _fit_head(scorer, fast, images, values)
    kept, shares = chosen_parts(scorer, clean, list(attacked.values()), rate)
    columns = [place for place, name in enumerate(scorer.names) if name in kept.names]
    if kept.detector.names != scorer.detector.names:
        _fit_head(kept, fast, images, values[:, columns])
    scales = kept.scale, *(sentinel.scale for sentinel in kept.sentinels)
    for scale, (part,) in zip(scales, kept.divided(shares[None]), strict=True):
        scale.shares = part
    _fit_scales(kept, clean[:, columns], rate)
    threshold = kept.alarms(clean[:, columns]).amax(1).quantile(1 - rate)
    findings["dropped"] = [name for name in dict.fromkeys(scorer.names) if name not in kept.names]
    findings["caught"] = {
        name: share_of(kept.alarms(found[:, columns]).amax(1) > threshold)
        for name, found in attacked.items()
    }
    return kept


def fit_alarms(
    scorer: Scorer, execution: Execution, images: ImageSet, values: Tensor, rate: float
) -> None:
    """Fit the head on these clean values, and give each alarm its share of the rate."""
    _fit_scales(scorer, _fit_head(scorer, execution, images, values), rate)


def _fit_head(scorer: Scorer, execution: Execution, images: ImageSet, values: Tensor) -> Tensor:
    """Fit the head, and return the values on which alarms may then be scaled."""
    for_head = values
    if scorer.sentinels and scorer.detector.head.overfits:
        # On its own images such a head looks too good, and would take the sentinels' share.
        for_head, values = values[::2], values[1::2]
    classifier = scorer.classifier.run_with(execution)
    scorer.detector.fit_head(classifier, images, scorer.divided(for_head)[0])
    return values


def _fit_scales(scorer: Scorer, values: Tensor, rate: float) -> None:
    """Scale each alarm. The others' shares are counted on the images that robust sentinels pass."""
    if not scorer.sentinels:
        return
    own, *others = scorer.divided(values)
    passed = torch.ones_like(values[:, 0], dtype=torch.bool)
    for sentinel, columns in zip(scorer.sentinels, others, strict=True):
        is_robust = sentinel in scorer.robust_sentinels
        sentinel.scale.fit(columns if is_robust else columns[passed], rate)
        if is_robust:
            passed &= (sentinel.scale(columns) <= 0).all(1)
    scorer.scale.fit(scorer.detector.head(own)[passed], rate)


def calibrate(
    scorer: Scorer, values: Tensor, rate: float, held_out: Tensor, learned: Tensor
) -> None:
    """Set the threshold from the values of held-out images. The last two arguments are hashes."""
    scores = scorer.alarms(values).amax(1).sort().values.cpu()
    scorer.calibration = Calibration(rate, scores, held_out, learned)
