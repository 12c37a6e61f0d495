"""Training a sentinel from a model and unlabelled images, within a time budget."""
