"""Every detector, by name."""

from meetsafe.detectors import paper
from meetsafe.detectors.base import Detector
from meetsafe.detectors.default import default
from meetsafe.registry import Registry

DETECTORS: Registry[Detector] = Registry(
    "detector",
    {
        "default": default,
        "meetsafe": paper.meetsafe,
        "lrd": paper.lrd,
        "squeezing": paper.squeezing,
        "whitening": paper.whitening,
    },
)
