"""Signals: images and a trace in, numbers out. Higher is always more suspicious."""
