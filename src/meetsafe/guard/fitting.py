"""From a classifier and clean images to a guard."""

from meetsafe.classifier import Classifier
from meetsafe.classifier.identity import fingerprint
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import Labels
from meetsafe.detectors.base import Detector
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.core import Guard
from meetsafe.guard.file import Contents
from meetsafe.guard.split import Distinct

ACCURACY_SAMPLE = 1000


def fit_guard(
    classifier: Classifier,
    images: ImageSet,
    labels: Labels | None,
    detector: Detector,
    name: str,
    rate: float,
) -> Guard:
    """Fit and calibrate. Labels teach nothing: they check that model and images belong together."""
    distinct = Distinct.of(images, classifier.seed).unseen_by(classifier.model)
    learned, held_out = distinct.split(rate, *detector.image_range)
    if labels is not None:
        sample = distinct.images[:ACCURACY_SAMPLE]
        labels.note_absent(classifier.classes)
        labels[sample.rows].check_against(classifier.predict(sample), classifier.classes)
    detector.fit(classifier, learned.images, classifier.seed)
    calibration = Calibration.measure(classifier, detector, held_out, learned.hashes, rate)
    contents = Contents(classifier, detector, name, calibration, fingerprint(classifier.module))
    return Guard(contents)
