"""ROC curves, the area under them, and accuracy.

scikit-learn is imported on use, since a scan should not wait a second for it.
"""

from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.labels import find_labels
from meetsafe.data.published import Labelled
from meetsafe.models.classifier import wrap
from meetsafe.models.names import ModelLike
from meetsafe.ops.rates import Rate, rate

Z_95 = 1.959964


class Area(TypedDict):
    value: float | None
    low: float | None
    high: float | None


def _pooled(clean: Tensor, attacked: Tensor) -> tuple[list[bool], list[float]]:
    # An image with no score is flagged, so it ranks above all others.
    scores = [*clean.tolist(), *attacked.nan_to_num(float(clean.max()) + 1).tolist()]
    return [False] * len(clean) + [True] * len(attacked), scores


def auroc(clean: Tensor, attacked: Tensor) -> Area:
    """Return the area under the ROC curve, with Newcombe's (2006) score interval.

    Unlike a normal interval, that one does not shrink to a point when the area is 1.
    """
    from sklearn.metrics import roc_auc_score

    if len(attacked) == 0 or len(clean) == 0:
        return Area(value=None, low=None, high=None)
    area = float(roc_auc_score(*_pooled(clean, attacked)))
    truth, others = np.linspace(0, 1, 10_001), (len(clean) + len(attacked)) / 2 - 1
    spread = 1 + others * ((1 - truth) / (2 - truth) + truth / (1 + truth))
    variance = truth * (1 - truth) * spread / (len(clean) * len(attacked))
    plausible = [area, *truth[(area - truth) ** 2 <= Z_95**2 * variance]]
    return Area(value=area, low=float(min(plausible)), high=float(max(plausible)))


def roc(clean: Tensor, attacked: Tensor) -> tuple[list[float], list[float]]:
    """Return the false-alarm rates of a ROC curve, and the share caught at each."""
    from sklearn.metrics import roc_curve

    alarms, caught, _ = roc_curve(*_pooled(clean, attacked))
    return alarms.tolist(), caught.tolist()


def accuracy_on(model: ModelLike, data: Labelled) -> Rate:
    """Return the share of labelled images that a model classifies correctly."""
    classifier, source = wrap(model, data.source)
    if (labels := find_labels(source, data.labels, classifier.classes)) is None:
        raise ValueError("the test images have no labels")
    images = classifier.images(source).tracked("Testing")
    with torch.no_grad():
        predicted = torch.cat([classifier.trace(batch).label.cpu() for batch in images])
    return rate(predicted == labels.indices)
