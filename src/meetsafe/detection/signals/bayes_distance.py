"""The distance from an image's random features to its class's clean ones (Ávila et al. 2025)."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from meetsafe.bayes import is_bayesian
from meetsafe.bayes.layers import check_choices
from meetsafe.data.hashes import image_hashes
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.detection.signals.class_references import REDUCTIONS, ClassReferences
from meetsafe.detection.signals.hidden_units import layer_names
from meetsafe.detection.signals.keyed import Key
from meetsafe.detection.signals.passes import NONE, OWN, Feature, Passes, plan_passes
from meetsafe.models.classifier import EXACT, Classifier, Trace
from meetsafe.ops.distances import DISTANCES
from meetsafe.support.registry import check_choice

CONV, EARLY, AUTO = "conv", "early", "auto"
MAX_PASSES = 1000


def _feature(name: str, classifier: Classifier) -> Feature:
    """Resolve "conv", "early" or a layer's name."""
    if name == CONV and name not in classifier.description.layers:
        return Feature(classifier.description.last_feature_map, "max")
    is_early = name == EARLY and name not in classifier.description.layers
    return Feature(classifier.description.blocks[0] if is_early else name)


class BayesDistance(Signal):
    """Gives one column for each of `features`. The `bayes` detector documents the settings.

    The Bayesian copy is made again from the model when needed, so no file holds its weights.
    """

    kind = "bayes-distance"
    names = ("bayes-distance",)
    memorises = True
    settings = (
        *("features", "bayesian", "posterior", "spread", "passes", "components"),
        *("references", "distance", "reduce"),
    )
    learned = ("chosen_features", "chosen_bayesian", "taps")
    fitted = ("secret",)
    secret: Tensor

    def __init__(
        self,
        features: Sequence[str],
        bayesian: str | Sequence[str],
        posterior: str,
        spread: float,
        passes: int,
        components: int,
        references: int,
        distance: str,
        reduce: str,
        key: str = "",
    ) -> None:
        super().__init__()
        check_choices(posterior, "gaussian", spread)
        check_choice("distance", distance, DISTANCES)
        check_choice("reduce", reduce, REDUCTIONS)
        if passes > MAX_PASSES:
            raise ValueError(f"passes must be at most {MAX_PASSES:,}, not {passes:,}")
        self.features = list(features)
        self.bayesian = bayesian if isinstance(bayesian, str) else layer_names(bayesian)
        self.chosen_features: Sequence[Sequence[str]] = ()
        self.chosen_bayesian, self.taps = self.bayesian, list[str]()
        self.posterior, self.spread, self.passes = posterior, spread, passes
        self.components, self.references = components, references
        self.distance, self.reduce = distance, reduce
        self.clean = nn.ModuleList(ClassReferences() for _ in features)
        self._phrase, self._guesses_key = key, False
        # The copies that `redrawn` makes share this cache.
        self._plans: dict[object, Passes] = {}

    @property
    def width(self) -> int:
        return len(self.features)

    @property
    def layers(self) -> tuple[str, ...]:
        return tuple(self.taps)

    @property
    def keyed(self) -> bool:
        return self.bayesian != NONE

    def redrawn(self) -> Self:
        other = copy.copy(self)
        other._guesses_key = True
        return other

    def fit(self, fitting: FittingSet) -> None:
        classifier = fitting.classifier
        if self.bayesian == AUTO:
            self.chosen_bayesian = OWN if is_bayesian(classifier.module) else "last"
        if self.bayesian == OWN and not is_bayesian(classifier.module):
            raise ValueError("bayesian=own needs a model with Bayesian layers")
        self.chosen_features = [_feature(each, classifier) for each in self.features]
        self._plans.clear()
        plan = self._plan(classifier)
        self.taps, key = list(plan.taps), self._first_key(fitting)
        self.secret = torch.tensor(list(key.secret), dtype=torch.uint8, device=classifier.device)
        # The paper's code gives a reference image half the passes. We run fewer if their results
        # would exceed the number of references that are kept.
        kept = self.references * classifier.classes.count
        passes = max(1, min(self.passes // 2, -(-kept // len(fitting.images))))
        found = [
            (trace.label, *plan.read(images, trace, key, passes))
            for images, trace in fitting.traces(self.taps)
        ]
        labels, *columns = (
            torch.cat(parts, parts[0].ndim // 2) for parts in zip(*found, strict=True)
        )
        for references, features in zip(self.per_feature, columns, strict=True):
            # An image with non-finite features is reported later, by the head or calibration.
            usable = features.isfinite().all(2).all(0)
            sizes = classifier.classes.count, self.components, self.references
            references.fit(features[:, usable], labels[usable], *sizes)

    def read(self, images: Tensor, trace: Trace, classifier: Classifier) -> list[Tensor]:
        """Return each feature in every pass, shaped (passes, N, channels)."""
        key = Key.guessed() if self._guesses_key else Key(bytes(self.secret.tolist()))
        return self._plan(classifier).read(images, trace, key, self.passes)

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        pairs = zip(self.per_feature, self.read(images, trace, classifier), strict=True)
        columns = [each(found, trace.label, self.distance, self.reduce) for each, found in pairs]
        return torch.stack(columns, 1)

    @property
    def per_feature(self) -> list[ClassReferences]:
        return [each for each in self.clean if isinstance(each, ClassReferences)]

    def _first_key(self, fitting: FittingSet) -> Key:
        """Derive the key from the user's phrase, or else from the seed and the clean images."""
        if self._phrase:
            return Key.derived(self._phrase.encode())
        hashes = (image_hashes(batch).numpy().tobytes() for batch in fitting.images)
        return Key.derived(str(fitting.classifier.seed).encode(), b"".join(hashes))

    def _plan(self, classifier: Classifier) -> Passes:
        # The copy is made again when the model moves to another device or type.
        weight = next(classifier.module.parameters(), torch.empty(0))
        if (place := (weight.device, weight.dtype)) not in self._plans:
            self._plans.clear()
            features = [Feature(*each) for each in self.chosen_features]
            conversion = {"posterior": self.posterior, "spread": self.spread}
            exact = classifier.run_with(EXACT)
            self._plans[place] = plan_passes(exact, features, self.chosen_bayesian, **conversion)
        return self._plans[place]
