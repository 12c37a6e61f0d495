"""The classes and registries for writing your own detector or attack."""

from meetsafe.attacks.base import Attack
from meetsafe.attacks.registry import ATTACKS
from meetsafe.attacks.task import Task
from meetsafe.detection.base import Detector
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.heads.base import Head, Samples
from meetsafe.detection.heads.linear import Logistic
from meetsafe.detection.heads.mixture import Mixture
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.base import Signal
from meetsafe.models.classifier import Classifier, Trace

__all__ = [
    "ATTACKS",
    "DETECTORS",
    "Attack",
    "Classifier",
    "Detector",
    "FittingSet",
    "Head",
    "Logistic",
    "Mixture",
    "Samples",
    "Signal",
    "TailMaximum",
    "Task",
    "Trace",
]
