"""From a classifier and clean images to a guard."""

from meetsafe.data.distinct import Distinct
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Labels
from meetsafe.detection.base import Detector
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.core import Guard
from meetsafe.guard.file import Contents
from meetsafe.guard.speed import fast_copy
from meetsafe.guard.split import unseen_by
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprints
from meetsafe.support.feedback import warn

ACCURACY_SAMPLE, AGREEMENT_SAMPLE = 1000, 200
LEAST_AGREEMENT = 0.5


def fit_guard(
    classifier: Classifier,
    images: ImageSet,
    labels: Labels | None,
    detector: Detector,
    name: str,
    rate: float,
) -> Guard:
    """Fit and calibrate. Labels teach nothing: they check that model and images belong together."""
    distinct = unseen_by(Distinct.of(images, classifier.seed), classifier)
    learned, held_out = distinct.split(rate, *detector.image_range)
    if labels is not None:
        sample = distinct.images[:ACCURACY_SAMPLE]
        labels.note_absent(classifier.classes)
        labels[sample.rows].check_against(classifier.predict(sample), classifier.classes)
    if classifier.sentinel is not None:
        _check_agreement(classifier, classifier.sentinel, learned.images[:AGREEMENT_SAMPLE])
    for_head = detector.fit_signals(classifier, learned.images)
    fast = fast_copy(classifier, detector, low_precision=True)
    detector.fit_head(fast, for_head, rate)
    calibration = Calibration.measure(fast, detector, held_out, learned.hashes, rate)
    contents = Contents(classifier, detector, name, calibration, fingerprints(classifier))
    return Guard(contents, fast)


def _check_agreement(model: Classifier, sentinel: Classifier, images: ImageSet) -> None:
    share = float((model.predict(images) == sentinel.predict(images)).float().mean())
    if share < LEAST_AGREEMENT:
        warn(
            f"the sentinel gives the model's answer on only {share:.0%} of the images, so it will "
            "stop little; check its class order, its input size and its mean and std"
        )
