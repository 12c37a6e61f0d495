"""Ranking detectors by what they catch, with the ranks that the sample cannot tell apart."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TypedDict

import torch
from torch import Tensor

from meetsafe.auditing.runs import Cell
from meetsafe.ops.rates import Rate, interval

# An attack with fewer successes than this is too uncertain to count as a detector's worst.
FEWEST_SUCCESSES = 10


class Mean(TypedDict):
    """A mean of shares with its 95% interval. With no images, these are None."""

    images: int
    value: float | None
    low: float | None
    high: float | None


class Rank(TypedDict):
    """A place in the table, and the 95% range of the true rank. Equal figures share a place."""

    value: int
    low: int
    high: int


def caught_shares(verdicts: Sequence[Cell], fooled: Sequence[Tensor]) -> Tensor:
    """Return the share of its successful attacks that is flagged, for each image that has any."""
    flagged, counted = torch.stack([each["flagged"] for each in verdicts]), torch.stack([*fooled])
    return ((flagged & counted).sum(0).double() / counted.sum(0))[counted.any(0)]


def mean_of(shares: Tensor) -> Mean:
    """Return the mean with a Clopper-Pearson interval, in which each image counts as one trial.

    The attacks on one image succeed and fail together, so counting each would be too sure.
    """
    count, total = float(shares.sum()), len(shares)
    if total == 0:
        return Mean(images=0, value=None, low=None, high=None)
    low, high = interval(count, total)
    return Mean(images=total, value=count / total, low=low, high=high)


def worst_attack(caught: Mapping[str, Rate]) -> str | None:
    """Return the attack that is caught least, if possible among those with enough successes."""
    for fewest in (FEWEST_SUCCESSES, 1):
        if counted := [name for name, found in caught.items() if found["total"] >= fewest]:
            return min(counted, key=lambda name: caught[name]["value"] or 0)
    return None


def ranks(shares: Mapping[str, Tensor]) -> dict[str, Rank]:
    """Rank detectors by their mean share, from the highest. The shares are of the same images.

    One detector is clearly above another if their differences `d` on the images give a large
    `sum(d) / sqrt(sum(d²))`. That is McNemar's test, extended to shares. The limit allows for
    comparing each detector with all the others.
    """
    limit, found = NormalDist().inv_cdf(1 - 0.025 / max(1, len(shares) - 1)), {}
    for name, own in shares.items():
        gaps = torch.stack([other - own for other in shares.values()])
        # Equal sums of different shares may differ by rounding.
        sums, needed = gaps.sum(1).round(decimals=9), limit * gaps.norm(dim=1)
        found[name] = Rank(
            value=1 + int((sums > 0).sum()),
            low=1 + int((sums > needed).sum()),
            high=len(shares) - int((sums < -needed).sum()),
        )
    return dict(sorted(found.items(), key=lambda item: item[1]["value"]))
