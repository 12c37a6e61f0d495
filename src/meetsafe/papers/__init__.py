"""Rerunning the two papers, with our figures beside theirs."""
