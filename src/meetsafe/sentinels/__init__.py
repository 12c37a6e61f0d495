"""Sentinels: second classifiers that check the label which the model gave."""
