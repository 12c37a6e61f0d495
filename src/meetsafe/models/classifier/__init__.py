"""The user's model behind one interface."""

from meetsafe.models.classifier.core import NOT_FINITE, Classifier, Trace, plain_mode
from meetsafe.models.classifier.setup import InputOptions, wrap

__all__ = ["NOT_FINITE", "Classifier", "InputOptions", "Trace", "plain_mode", "wrap"]
