"""Conformal p-values, and what a finite calibration set means for the false-alarm rate."""

import torch
from torch import Tensor


def p_values(scores: Tensor, sorted_clean: Tensor) -> Tensor:
    """Return (1 + #{clean >= score}) / (n + 1), in float64 to compare exactly with a rate."""
    count = len(sorted_clean)
    if torch.compiler.is_exporting():  # ONNX has no binary search.
        at_least = (sorted_clean >= scores[:, None]).sum(1)
    else:
        at_least = count - torch.searchsorted(sorted_clean, scores.contiguous())
    return (1 + at_least).double() / (count + 1)


def alarm_ranks(rate: float, count: int) -> int:
    """Return how many of the count + 1 possible p-values are at most `rate`."""
    ranks = round(rate * (count + 1))
    return ranks if ranks / (count + 1) <= rate else ranks - 1


def images_needed(rate: float, ranks: int = 1) -> int:
    """Return the fewest calibration images with which `ranks` p-values are at most `rate`."""
    count = max(1, round(ranks / rate) - 1)
    return count if alarm_ranks(rate, count) >= ranks else count + 1


def rate_interval(rate: float, count: int) -> tuple[float, float]:
    """Return the 95% interval of the true false-alarm rate, from Beta(k, n + 1 - k) (Vovk 2012)."""
    from scipy.special import betaincinv

    ranks = alarm_ranks(rate, count)
    low, high = betaincinv(ranks, count + 1 - ranks, [0.025, 0.975])
    return float(low), float(high)
