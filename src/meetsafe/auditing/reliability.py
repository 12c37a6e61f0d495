"""A classifier's expected calibration error (ECE) and uncertainty calibration error (UCE)."""

import math
from typing import TypedDict

import torch
from torch import Tensor

BINS = 15


class Bin(TypedDict):
    """The mean of what the model claimed in this range, and how often it came true."""

    low: float
    high: float
    count: int
    claimed: float
    observed: float


class Calibration(TypedDict):
    error: float
    bins: list[Bin]


class Reliability(TypedDict):
    ece: Calibration
    uce: Calibration


def _binned(claimed: Tensor, observed: Tensor) -> Calibration:
    places = (claimed * BINS).long().clamp(0, BINS - 1)
    bins = [
        Bin(
            low=place / BINS,
            high=(place + 1) / BINS,
            count=int((rows := places == place).sum()),
            claimed=float(claimed[rows].mean()),
            observed=float(observed[rows].double().mean()),
        )
        for place in places.unique().tolist()
    ]
    gaps = sum(each["count"] * abs(each["observed"] - each["claimed"]) for each in bins)
    return Calibration(error=gaps / len(claimed), bins=bins)


def reliability(logits: Tensor, correct: Tensor) -> Reliability:
    """Compare confidence with accuracy (ECE), and normalised entropy with the error rate (UCE)."""
    shares = logits.double().softmax(1)
    uncertainty = torch.special.entr(shares).sum(1) / math.log(shares.shape[1])
    return Reliability(ece=_binned(shares.amax(1), correct), uce=_binned(uncertainty, ~correct))
