"""Heads, which turn the signal values of an image into one score."""
