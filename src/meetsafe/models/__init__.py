"""Architectures, and the names by which users point at a model."""
