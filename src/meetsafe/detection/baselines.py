"""The detectors that Stenhuis et al. (2025) compare with, on the inputs that they give them."""

from meetsafe.detection.base import Detector
from meetsafe.detection.heads.kernel_svm import KernelSvm
from meetsafe.detection.heads.linear import LinearSvm, Logistic
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.signals.brisque import Brisque, BrisqueReachability
from meetsafe.detection.signals.class_mixtures import ClassMixtures
from meetsafe.detection.signals.extremes import Extremes
from meetsafe.detection.signals.hidden_units import Layers
from meetsafe.detection.signals.kernel_density import KernelDensity
from meetsafe.detection.signals.lid import IntrinsicDimension
from meetsafe.detection.signals.lof import OutlierFactor
from meetsafe.detection.signals.mahalanobis import Mahalanobis
from meetsafe.detection.signals.uncertainty import Uncertainty


def lof(layer: Layers = (), neighbours: int = 8, bags: int = 10, units: int = 10) -> Detector:
    """Breunig et al. (2000)."""
    return Detector([OutlierFactor(neighbours, bags, layer=layer, units=units)], TailMaximum())


def lrd_brisque(neighbours: int = 8, bags: int = 10, units: int = 10) -> Detector:
    """Stenhuis et al. (2025)."""
    return Detector([BrisqueReachability(neighbours, bags, units=units)], TailMaximum())


def kde_bu(layer: Layers = (), units: int = 10) -> Detector:
    """Feinman et al. (2017)."""
    return Detector([KernelDensity(layer, units), Uncertainty()], Logistic())


def lid(layer: Layers = (), neighbours: int = 8, units: int = 10) -> Detector:
    """Ma et al. (2018)."""
    return Detector([IntrinsicDimension(neighbours, layer=layer, units=units)], Logistic())


def mahalanobis() -> Detector:
    """Lee et al. (2018), without their input perturbation and layer ensemble."""
    return Detector([Mahalanobis()], TailMaximum())


def i_defender(layer: Layers = (), components: int = 8, units: int = 10) -> Detector:
    """Zheng and Hong (2018)."""
    return Detector([ClassMixtures(components, layer=layer, units=units)], TailMaximum())


def exm(layer: Layers = ()) -> Detector:
    """Li and Li (2017), with one linear SVM in place of their cascade."""
    return Detector([Extremes(layer)], LinearSvm())


def brisque_svm() -> Detector:
    """Kherchouche et al. (2020)."""
    return Detector([Brisque()], KernelSvm())
