"""Every detector, by name."""

from meetsafe.detection import baselines, paper
from meetsafe.detection.base import Detector
from meetsafe.detection.bayes import bayes
from meetsafe.detection.default import default
from meetsafe.support.registry import Registry

DETECTORS: Registry[Detector] = Registry(
    "detector",
    {
        "default": default,
        "meetsafe": paper.meetsafe,
        "bayes": bayes,
        "lrd": paper.lrd,
        "squeezing": paper.squeezing,
        "whitening": paper.whitening,
        "lof": baselines.lof,
        "lrd-brisque": baselines.lrd_brisque,
        "kde-bu": baselines.kde_bu,
        "lid": baselines.lid,
        "mahalanobis": baselines.mahalanobis,
        "i-defender": baselines.i_defender,
        "exm": baselines.exm,
        "brisque-svm": baselines.brisque_svm,
    },
)
