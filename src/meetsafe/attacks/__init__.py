"""Attacks: each file holds one search, and the base checks what it finds."""
