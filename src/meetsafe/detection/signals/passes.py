"""Reading features from several passes through a Bayesian copy of the classifier."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meetsafe.bayes import BayesianLinear, convert, is_bayesian
from meetsafe.bayes.layers import bayesian_layers
from meetsafe.bayes.noise import shared_noise
from meetsafe.bayes.sampling import sign_between
from meetsafe.detection.signals.keyed import Key
from meetsafe.models.classifier import Classifier, Execution, Trace
from meetsafe.models.classifier.layers import INPUT, LOGITS
from meetsafe.ops.closeness import agree
from meetsafe.ops.layout import CHANNELS_LAST_BATCH

NONE, OWN = "none", "own"
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {"max": torch.amax, "mean": torch.mean}


class Feature(NamedTuple):
    """A layer's channels, pooled over its positions."""

    layer: str
    pooling: str = "mean"

    def of(self, outputs: Mapping[str, Tensor]) -> Tensor:
        return POOLINGS[self.pooling](outputs[self.layer], 2)


class Passes:
    """Reads features from the guard's own pass. Subclasses read them from random passes."""

    def __init__(self, features: Sequence[Feature]) -> None:
        self.features = features
        self.taps = self.layers = tuple(feature.layer for feature in features)

    def read(self, images: Tensor, trace: Trace, key: Key, count: int) -> list[Tensor]:
        """Return each feature as (passes, N, channels), with one pass if all would be equal."""
        return [feature.of(trace.features)[None] for feature in self.features]


class HeadPasses(Passes):
    """Runs only the last layer again, for models in which no other layer is random."""

    def __init__(
        self, features: Sequence[Feature], head: BayesianLinear, feed: str, sign: int
    ) -> None:
        super().__init__(features)
        self.head, self.feed, self.sign = head, feed, sign
        self.taps = (*self.layers, feed)

    def read(self, images: Tensor, trace: Trace, key: Key, count: int) -> list[Tensor]:
        found = super().read(images, trace, key, count)
        if LOGITS not in self.layers:
            return found
        with shared_noise(key.generator(0)):
            rows = trace.features[self.feed].flatten(1).to(self.head.weight)
            drawn = self.sign * self.head.passes(rows, 2 * count).to(trace.logits)
        logits = drawn.take_along_dim(key.picks(images, count)[..., None], 0)
        return [logits if n == LOGITS else each for n, each in zip(self.layers, found, strict=True)]


class WholePasses(Passes):
    """Runs the whole Bayesian copy in each pass, for models with earlier random layers."""

    def __init__(self, features: Sequence[Feature], copy: Classifier) -> None:
        super().__init__(features)
        self.copy, self.taps, self.channels_last = copy, (), _takes_channels_last(copy)

    def read(self, images: Tensor, trace: Trace, key: Key, count: int) -> list[Tensor]:
        picks, parts = key.picks(images, count), []
        for draw in picks.unique().tolist():
            own = images[picks[draw // 2] == draw]
            quick = self.channels_last and len(own) >= CHANNELS_LAST_BATCH
            execution = Execution(channels_last=quick, generator=key.generator(draw))
            outputs = self.copy.run_with(execution).trace(own, self.layers).features
            parts.append([feature.of(outputs) for feature in self.features])
        # The parts are sorted by draw, so put them back in the order of passes and images.
        places = picks.flatten().argsort(stable=True).argsort().view(picks.shape)
        return [torch.cat(column)[places] for column in zip(*parts, strict=True)]


def plan_passes(
    classifier: Classifier, features: Sequence[Feature], layers: Any, **conversion: Any
) -> Passes:
    """Choose the cheapest way to read the features. `layers` is NONE, OWN or as for `convert`."""
    module, (feed, sign) = classifier.module, _head(classifier)
    path = feed.removesuffix(INPUT)
    if layers == NONE:
        return Passes(features)
    if layers == OWN:
        only_head = list(bayesian_layers(module)) == [path]
    else:
        only_head = layers in ("last", path, [path]) and not is_bayesian(module)
    if sign and only_head:
        head: nn.Module = module.get_submodule(path)
        head = head if layers == OWN else convert(head, "all", **conversion).requires_grad_(False)
        if isinstance(head, BayesianLinear):
            return HeadPasses(features, head, feed, sign)
    if layers != OWN:
        module = convert(module, layers, **conversion).requires_grad_(False)
    copy = replace(classifier, model=replace(classifier.model, module=module))
    return WholePasses(features, copy)


@torch.no_grad()
def _takes_channels_last(classifier: Classifier) -> bool:
    """Whether the model gives the same answer for input in the faster memory layout."""
    plain, quick = (
        classifier.run_with(Execution(channels_last=each, generator=torch.Generator()))
        for each in (False, True)
    )
    try:
        return agree(plain(plain.probe()), quick(plain.probe()), 1e-3)
    except RuntimeError:  # `.view` on a feature map fails in that layout.
        return False


def _head(classifier: Classifier) -> tuple[str, int]:
    """Return the name of the last dense layer's input, and a sign.

    The sign is 1 if that layer gives the logits, -1 if it gives their negatives, and otherwise 0.
    """
    if (feed := classifier.description.head_input) == LOGITS:
        return feed, 0
    name = feed.removesuffix(INPUT)
    with torch.no_grad():
        single_pass = classifier.run_with(Execution(generator=torch.Generator()))
        found = single_pass.trace(classifier.probe(), [name, LOGITS]).features
    return feed, sign_between(found[name][..., 0], found[LOGITS][..., 0])
