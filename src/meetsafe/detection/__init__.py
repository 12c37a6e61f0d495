"""Detectors: signals and a head, and the recipes that pick them."""
