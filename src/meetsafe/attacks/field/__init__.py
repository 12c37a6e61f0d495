"""Attacks that people make in practice, beyond the textbook ones."""
