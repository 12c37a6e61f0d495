"""From a classifier and clean images to a fitted guard."""

import torch
from torch import Tensor

from meetsafe.data.distinct import Distinct
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Labels
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.judge import Judge, judging_execution
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.split import unseen_by
from meetsafe.models.classifier import Execution, plain_mode
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.ops.rates import rate as share_of
from meetsafe.support.feedback import warn

ACCURACY_SAMPLE, AGREEMENT_SAMPLE = 1000, 200
LEAST_AGREEMENT = 0.5
# Only sentinels stop an attacker who knows the guard, so they get most of the alarm rate.
SENTINEL_SHARE = 0.83


@plain_mode()
def fit_guard(
    scorer: Scorer,
    images: ImageSet,
    name: str,
    rate: float,
    labels: Labels | None = None,
    *,
    exact: bool = False,
) -> Judge:
    """Fit and calibrate a new scorer. Labels only check that model and images belong together."""
    classifier, detector = scorer.classifier, scorer.detector
    distinct = unseen_by(Distinct.of(images, classifier.seed), scorer.classifiers)
    learned, held_out = distinct.split(rate, *detector.image_range)
    fast, findings = judging_execution(scorer, exact=exact), {}
    if labels is not None:
        sample = distinct.images[:ACCURACY_SAMPLE]
        predicted = classifier.run_with(fast).predict(sample)
        labels.note_absent(classifier.classes)
        labels[sample.rows].check_against(predicted, classifier.classes)
        findings["accuracy"] = share_of(predicted == labels.indices[sample.rows])
    _check_agreement(scorer, learned.images[:AGREEMENT_SAMPLE], fast)
    generator = torch.Generator().manual_seed(classifier.seed)
    for_head = detector.fit_signals(FittingSet(classifier, learned.images, generator, fast))
    if detector.layers:  # They are known only now, and tuning must leave them as they are.
        fast = judging_execution(scorer, exact=exact)
    fit_alarms(
        scorer, fast, for_head, scorer.measure_all(for_head, fast, "Fitting the score"), rate
    )
    values = scorer.measure_all(held_out.images, fast, "Calibrating")
    calibrate(scorer, values, rate, held_out.hashes, learned.hashes)
    fingerprints = [fingerprint(each.module) for each in scorer.classifiers]
    return Judge(scorer, name, fingerprints, fast, findings)


def fit_alarms(
    scorer: Scorer, execution: Execution, images: ImageSet, values: Tensor, rate: float
) -> None:
    """Fit the head on these clean values, and divide the alarm rate among it and the sentinels."""
    detector, for_head = scorer.detector, values
    if scorer.sentinels and detector.head.overfits:
        # On its own images such a head looks too good, and would take the sentinels' share.
        for_head, values = values[::2], values[1::2]
    detector.fit_head(scorer.classifier.run_with(execution), images, scorer.divided(for_head)[0])
    if not scorer.sentinels:
        return
    # Each share is counted on the images that earlier sentinels pass.
    own, *others = scorer.divided(values)
    passed = torch.ones_like(values[:, 0], dtype=torch.bool)
    for sentinel, columns in zip(scorer.sentinels, others, strict=True):
        sentinel.scale.fit(columns[passed], [SENTINEL_SHARE * rate / len(others)])
        passed &= (sentinel.scale(columns) <= 0).all(1)
    weights = [detector.weights.get(name, 1) for name in detector.head.alarm_names(detector.names)]
    shares = [(1 - SENTINEL_SHARE) * rate * weight / sum(weights) for weight in weights]
    scorer.scale.fit(detector.head(own)[passed], shares)


def calibrate(
    scorer: Scorer, values: Tensor, rate: float, held_out: Tensor, learned: Tensor
) -> None:
    """Set the threshold from the values of held-out images. The last two arguments are hashes."""
    scores = scorer.alarms(values).amax(1).sort().values.cpu()
    scorer.calibration = Calibration(rate, scores, held_out, learned)


def _check_agreement(scorer: Scorer, images: ImageSet, execution: Execution) -> None:
    for sentinel in scorer.sentinels:
        model, own = (
            each.run_with(execution).predict(images)
            for each in (scorer.classifier, sentinel.classifier)
        )
        if (share := float((model == own).float().mean())) < LEAST_AGREEMENT:
            warn(
                f"the sentinel gives the model's answer on only {share:.0%} of the images, so it "
                "will stop little; check its class order, its input size and its mean and std"
            )
