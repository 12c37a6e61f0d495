"""The guard that an attacker can fit with the model, this package and images of their own."""

from dataclasses import replace

from meetsafe.data.images import ImageSet
from meetsafe.detection.base import Detector
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.judge import Judge
from meetsafe.guard.scorer import Scorer
from meetsafe.sentinels.base import Sentinel

# The attacker's guard flags this share of clean images, or twice the real guard's if that is more.
# What passes so strict a guard has a wide margin to spare on the real one.
STRICT_RATE, STRICTEST_RATE = 0.6, 0.9
FEWEST_IMAGES, MOST_SMALL_IMAGES, MOST_LARGE_IMAGES = 48, 400, 120


def fit_own_copy(judge: Judge, images: ImageSet, *, exact: bool) -> Judge:
    """Fit a guard with the same detector and backbone, from another seed.

    It gets none of the real guard's fitted values and no key. It has no robust sentinel either,
    since those weights are the user's own. It keeps every signal, because an attack that ignores
    one of the real guard's signals is caught by it.
    """
    real = judge.scorer
    public = [each for each in real.sentinels if each not in real.robust_sentinels]
    scorer = Scorer(
        replace(real.classifier, seed=real.classifier.seed + 1),
        Detector.rebuild(real.detector.describe()),
        [Sentinel.rebuild(each.describe(), classifier=each.classifier) for each in public],
    )
    rate = min(STRICTEST_RATE, max(STRICT_RATE, 2 * real.calibration.rate))
    return fit_guard(scorer, images, judge.name, rate, exact=exact, keep_all=True)
