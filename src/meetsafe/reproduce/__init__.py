"""Rerunning Stenhuis et al. (2025). `published/` holds the figures of their tables."""
