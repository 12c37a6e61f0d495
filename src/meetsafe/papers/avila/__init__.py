"""Ávila (2025): Bayesian layers."""
