"""The detector of Ávila et al. (2025), with the decision rule of BATer (Li et al. 2021)."""

from collections.abc import Sequence

from meetsafe.bayes.conversion import SPREAD
from meetsafe.detection.base import Detector
from meetsafe.detection.heads.linear import Logistic
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.signals.base import Signal
from meetsafe.detection.signals.bayes_distance import AUTO, EARLY, BayesDistance
from meetsafe.detection.signals.hidden_units import Layers, layer_names
from meetsafe.detection.signals.margin import LowMargin
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.support.registry import check_choice

HEADS = {"threshold": TailMaximum, "logistic": Logistic}


def bayes(
    layer: Layers = (),
    bayesian: str | Sequence[str] = AUTO,
    posterior: str = "mean-field",
    spread: float = SPREAD,
    passes: int = 20,
    components: int = 32,
    references: int = 128,
    distance: str = "wasserstein",
    reduce: str = "mean",
    head: str = "threshold",
    margin: bool = True,
    key: str = "",
) -> Detector:
    """The distance from an image's random features to the clean features of its predicted class.

    Bayesian layers give other features on every pass. After PCA, the distance between a feature
    vector `a` and a clean one `b` is `mean(|sort(a) - sort(b)|)`, the Wasserstein distance of their
    coordinates. It is averaged over the passes and the clean vectors. The distance is from
    [Ávila et al. (2025)](https://doi.org/10.15446/rce.v48n2.116416), and the rule for single
    images from [Li et al. (2021)](https://arxiv.org/abs/2105.08620).

    Args:
        layer: The features, each with its own distance: "early", "conv", "logits" or layers' names.
            By default they are "early" and "logits".
        bayesian: The layers that a copy makes Bayesian: "last", "all" or names. "own" takes the
            model's own Bayesian layers, "auto" those or else the last, and "none" draws nothing.
        posterior: As for `bayes.convert`.
        spread: As for `bayes.convert`.
        passes: The number of random passes for each image.
        components: The most directions that PCA keeps.
        references: The most clean vectors that are kept for each class.
        distance: "wasserstein", "energy" or "coordinate".
        reduce: How to combine the distances to a class's vectors: "mean", "min" or "median".
        head: "threshold" learns from clean images alone, and "logistic" also from FGSM copies.
        margin: Also flag a low margin, because least-norm attacks stay close to clean features.
        key: A secret phrase for the draws. Give one if your clean images are public.
    """
    check_choice("head", head, HEADS)
    features = layer_names(layer) or [EARLY, LOGITS]
    sizes = passes, components, references
    signals: list[Signal] = [
        BayesDistance(features, bayesian, posterior, spread, *sizes, distance, reduce, key=str(key))
    ]
    return Detector(signals + [LowMargin()] * margin, HEADS[head]())
