"""How strongly features respond to an attack: equations 4 and 5 of Stenhuis et al. (2025)."""

import torch
from torch import Tensor

# A spread this far below a unit's own size is float32 rounding, not variation.
CONSTANT_SPREAD = 1e-5


def layer_utility(clean_mean: Tensor, attacked_mean: Tensor) -> float:
    """Return the shift of a layer's mean output, relative to its clean length."""
    length = clean_mean.double().norm()
    return float((attacked_mean - clean_mean).double().norm() / length) if length > 0 else 0.0


def unit_utility(clean: Tensor, attacked: Tensor) -> Tensor:
    """Return each column's mean absolute change in clean standard deviations; NaN if constant."""
    clean = clean.double()
    spread = clean.std(0)
    varies = spread > CONSTANT_SPREAD * clean.abs().mean(0)
    return torch.where(varies, (attacked - clean).abs().mean(0) / spread, torch.nan)


def best_units(clean: Tensor, attacked: Tensor, count: int) -> Tensor:
    """Return the columns with the highest utility, best first. Constant ones are never chosen."""
    utility = unit_utility(clean, attacked)
    usable = int(utility.isfinite().sum())
    return utility.nan_to_num(nan=-1.0).topk(min(count, usable)).indices
