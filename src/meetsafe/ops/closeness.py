"""Comparing two answers that may differ by rounding."""

from torch import Tensor


def agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Whether two tensors differ by at most this share of the first one's largest entry."""
    return not bool(((first - second).abs() > tolerance * first.abs().max()).any())
