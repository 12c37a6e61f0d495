"""Shares of cases, each with its counts and its 95% interval."""

from typing import TypedDict

import torch
from torch import Tensor

RISK = 0.05


class Rate(TypedDict):
    """A proportion with its 95% interval. If `total` is 0, the value and its bounds are None."""

    count: int
    total: int
    value: float | None
    low: float | None
    high: float | None


def interval(count: float, total: int, risk: float = RISK) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of `count / total`. It is wrong with chance `risk`."""
    from scipy.special import betaincinv

    low = float(betaincinv(count, total - count + 1, risk / 2)) if count else 0.0
    return low, float(betaincinv(count + 1, total - count, 1 - risk / 2)) if count < total else 1.0


def rate(hits: Tensor) -> Rate:
    """Return the share of entries that are True, with its Clopper-Pearson interval."""
    return rate_of(int(hits.sum()), len(hits))


def rate_of(count: int, total: int, risk: float = RISK) -> Rate:
    if total == 0:
        return Rate(count=0, total=0, value=None, low=None, high=None)
    low, high = interval(count, total, risk)
    return Rate(count=count, total=total, value=count / total, low=low, high=high)


def rate_above_quantile(values: Tensor, sample: Tensor, share: float) -> Rate:
    """Return how many values reach the level that `share` of the sample's population lies below.

    That level is itself estimated. The interval therefore spans the rates at the two ranks of the
    sample that enclose it with 95% confidence. A sample too small to have such a rank rules out no
    level on that side.
    """
    from scipy.stats import binom

    below, above = binom.interval(1 - RISK, len(sample), share)
    beyond = torch.tensor([torch.inf])
    ranked = torch.cat([-beyond, sample.sort().values, beyond])
    lenient, strict = (rate(values >= ranked[int(rank)]) for rank in (below, above + 1))
    return rate(values >= sample.quantile(share)) | {"low": strict["low"], "high": lenient["high"]}


def describe(measured: Rate) -> str:
    if measured["value"] is None:
        return "no cases"
    return (
        f"{measured['value']:.1%} ({measured['count']:,} of {measured['total']:,}; "
        f"95% interval {measured['low']:.1%} to {measured['high']:.1%})"
    )
