"""Ávila (2025), with the decision rule of BATer (Li et al. 2021)."""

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
    """How far an image's features, over keyed passes, lie from its predicted class's clean ones.

    Args:
        layer: The features, each with its own distance: "early", "conv", "logits" or layers' names.
            By default, "early" and "logits".
        bayesian: The layers that a copy makes Bayesian: "last", "all" or names. "own" takes the
            model's own Bayesian layers, "auto" those or else the last, and "none" draws nothing.
        posterior: As for `bayes.convert`.
        spread: As for `bayes.convert`.
        passes: For each image.
        components: The most that PCA keeps.
        references: The most clean vectors kept for each class.
        distance: "wasserstein", "energy" or "coordinate".
        reduce: Over a class's vectors: "mean", "min" or "median".
        head: "threshold" learns from clean images alone, and "logistic" also from FGSM.
        margin: Also flag a low margin. Least-norm attacks stay close to the clean features.
        key: A secret phrase for the draws. Give one if your clean images are public.
    """
    check_choice("head", head, HEADS)
    features = layer_names(layer) or [EARLY, LOGITS]
    sizes = passes, components, references
    signals: list[Signal] = [
        BayesDistance(features, bayesian, posterior, spread, *sizes, distance, reduce, key=str(key))
    ]
    return Detector(signals + [LowMargin()] * margin, HEADS[head]())
