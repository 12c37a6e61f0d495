"""Heads: the signals of an image in, one score out."""
