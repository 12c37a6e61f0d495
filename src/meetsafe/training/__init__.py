"""Training the papers' classifiers."""
