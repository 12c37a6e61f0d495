"""Every detector, by name. The command line imports this file, so it must not import PyTorch."""

from typing import TYPE_CHECKING

from meetsafe.support.registry import Registry

if TYPE_CHECKING:
    from meetsafe.detection.base import Detector

DETECTORS: "Registry[Detector]" = Registry(
    "detector",
    {
        "default": "meetsafe.detection.default:default",
        "meetsafe": "meetsafe.detection.paper:meetsafe",
        "bayes": "meetsafe.detection.bayes:bayes",
        "lrd": "meetsafe.detection.paper:lrd",
        "squeezing": "meetsafe.detection.paper:squeezing",
        "whitening": "meetsafe.detection.paper:whitening",
        "lof": "meetsafe.detection.baselines:lof",
        "lrd-brisque": "meetsafe.detection.baselines:lrd_brisque",
        "kde-bu": "meetsafe.detection.baselines:kde_bu",
        "lid": "meetsafe.detection.baselines:lid",
        "mahalanobis": "meetsafe.detection.baselines:mahalanobis",
        "i-defender": "meetsafe.detection.baselines:i_defender",
        "exm": "meetsafe.detection.baselines:exm",
        "brisque-svm": "meetsafe.detection.baselines:brisque_svm",
    },
)
