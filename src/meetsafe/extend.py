"""What a detector or an attack of your own is built from. examples/plugin.py uses it."""

from meetsafe.attacks.base import Attack
from meetsafe.attacks.registry import ATTACKS
from meetsafe.attacks.task import Task
from meetsafe.classifier import Classifier, Trace
from meetsafe.detectors.base import Detector
from meetsafe.detectors.registry import DETECTORS
from meetsafe.heads.base import Head
from meetsafe.heads.linear import Logistic
from meetsafe.heads.mixture import Mixture
from meetsafe.heads.tail_maximum import TailMaximum
from meetsafe.signals.base import Lesson, Signal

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
