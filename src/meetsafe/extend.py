"""What a detector or an attack of your own is built from. examples/plugin.py uses it."""

from meetsafe.attacks.base import Attack
from meetsafe.attacks.registry import ATTACKS
from meetsafe.attacks.task import Task
from meetsafe.detection.base import Detector
from meetsafe.detection.heads.base import Head
from meetsafe.detection.heads.linear import Logistic
from meetsafe.detection.heads.mixture import Mixture
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.base import Lesson, Signal
from meetsafe.models.classifier import Classifier, Trace

__all__ = [
    "ATTACKS",
    "DETECTORS",
    "Attack",
    "Classifier",
    "Detector",
    "Head",
    "Lesson",
    "Logistic",
    "Mixture",
    "Signal",
    "TailMaximum",
    "Task",
    "Trace",
]
