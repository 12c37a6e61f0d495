"""Ávila et al. (2025): Bayesian layers."""
