"""Sentinels from networks that the user gives, such as those that `harden` trains."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Unpack

from meetsafe.data.sources import Source
from meetsafe.models.classifier import Classifier, InputOptions
from meetsafe.models.classifier.setup import wrap_sentinel
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.base import Sentinel


def checked_smoothing(smoothing: float) -> float:
    if not isinstance(smoothing, Real) or not 0 <= float(smoothing) < math.inf:
        raise ValueError(f"smoothing must be a number of at least 0, not {smoothing!r}")
    return float(smoothing)


def given_sentinels(
    networks: Sequence[ModelLike],
    guarded: Classifier,
    smoothing: float | None,
    source: Source | None = None,
    **options: Unpack[InputOptions],
) -> list[Sentinel]:
    """Return a sentinel for each network. They are named "sentinel", "sentinel-2" and so on."""
    sentinels = []
    for number, network in enumerate(networks, 1):
        classifier = wrap_sentinel(network, guarded, source, **options)
        noise = checked_smoothing(classifier.model.smoothing if smoothing is None else smoothing)
        name = "sentinel" if number == 1 else f"sentinel-{number}"
        sentinels.append(Sentinel(classifier, name, noise))
    return sentinels
