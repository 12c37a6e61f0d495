"""Fitting several detectors to one model, attacking them all alike, and ranking them."""
