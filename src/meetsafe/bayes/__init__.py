"""Bayesian layers (Ávila 2025), and Bayesian copies of trained models."""

from meetsafe.bayes.conversion import convert
from meetsafe.bayes.layers import BayesianConv2d, BayesianLinear, is_bayesian, kl
from meetsafe.bayes.sampling import sample

__all__ = ["BayesianConv2d", "BayesianLinear", "convert", "is_bayesian", "kl", "sample"]
