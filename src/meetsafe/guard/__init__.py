"""A classifier, a detector and held-out clean scores."""
