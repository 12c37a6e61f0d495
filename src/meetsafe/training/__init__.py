"""The training loop, and the recipes that `meetsafe train` runs in it."""
