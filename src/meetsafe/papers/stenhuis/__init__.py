"""Stenhuis et al. (2025): MeetSafe."""
