"""Signals, which measure an image and the model's response. Higher is more suspicious."""
