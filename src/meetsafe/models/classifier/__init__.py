"""The user's model behind one interface."""

from meetsafe.models.classifier.core import NOT_FINITE, Classifier, Trace
from meetsafe.models.classifier.execution import EXACT, Execution
from meetsafe.models.classifier.modes import plain_mode
from meetsafe.models.classifier.setup import InputOptions, wrap

__all__ = [
    "EXACT",
    "NOT_FINITE",
    "Classifier",
    "Execution",
    "InputOptions",
    "Trace",
    "plain_mode",
    "wrap",
]
