"""The baselines of Stenhuis et al. (2025). Each reads the features that it gets in that paper."""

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
    """The local outlier factor, which compares an image's density with its neighbours' densities.

    The score of hidden units `a` is `mean(LRD(b)) / LRD(a)` over their `k` nearest clean neighbours
    `b`, with `LRD` as in `lrd`. It is from
    [Breunig et al. (2000)](https://doi.org/10.1145/342009.335388).

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
        neighbours: The number `k` of nearest clean images.
        bags: The number of random subsets of the units that the score is averaged over.
        units: How many hidden units to keep. Those that FGSM moves most are kept.
    """
    return Detector([OutlierFactor(neighbours, bags, layer=layer, units=units)], TailMaximum())


def lrd_brisque(neighbours: int = 8, bags: int = 10, units: int = 10) -> Detector:
    """Local reachability density of image-quality features, in place of hidden units.

    The score is `1 / LRD`, as in `lrd`, of the BRISQUE features that `brisque-svm` describes. It is
    from [Stenhuis et al. (2025)](https://doi.org/10.3389/fcomp.2025.1631561).

    Args:
        neighbours: The number `k` of nearest clean images.
        bags: The number of random subsets of the features that the score is averaged over.
        units: How many of the 36 features to keep. Those that FGSM moves most are kept.
    """
    return Detector([BrisqueReachability(neighbours, bags, units=units)], TailMaximum())


def kde_bu(layer: Layers = (), units: int = 10) -> Detector:
    """Kernel density and Bayesian uncertainty, joined by logistic regression.

    The density of hidden units `a` is `mean(exp(-‖a - b‖² / bandwidth²))` over the clean images `b`
    of the predicted class. The uncertainty is `mean(p · p) - mean(p) · mean(p)` over the softmax
    `p` of 50 passes with dropout. The regression learns from FGSM copies. It is from
    [Feinman et al. (2017)](https://arxiv.org/abs/1703.00410).

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
        units: How many hidden units to keep. Those that FGSM moves most are kept.
    """
    return Detector([KernelDensity(layer, units), Uncertainty()], Logistic())


def lid(layer: Layers = (), neighbours: int = 8, units: int = 10) -> Detector:
    """Local intrinsic dimensionality, which tends to be higher around an attacked image.

    The estimate is `-1 / mean(log(r_i / r_k))`, where `r_1` to `r_k` are the sorted distances from
    the hidden units to their nearest clean neighbours. Logistic regression on FGSM copies turns it
    into a score. It is from [Ma et al. (2018)](https://arxiv.org/abs/1801.02613).

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
        neighbours: The number `k` of nearest clean images.
        units: How many hidden units to keep. Those that FGSM moves most are kept.
    """
    return Detector([IntrinsicDimension(neighbours, layer=layer, units=units)], Logistic())


def mahalanobis() -> Detector:
    """The Mahalanobis distance from the logits to the nearest class. It has no options.

    The score of logits `z` is the least `(z - mean_c)ᵀ S⁻¹ (z - mean_c)` over the classes `c`,
    which share the covariance `S`. It follows
    [Lee et al. (2018)](https://arxiv.org/abs/1807.03888), without their input perturbation and
    their ensemble of layers.
    """
    return Detector([Mahalanobis()], TailMaximum())


def i_defender(layer: Layers = (), components: int = 8, units: int = 10) -> Detector:
    """I-Defender, which fits a Gaussian mixture to the hidden units of each class.

    The score of units `a` is `-log p(a | c) - t_c`, where `c` is the predicted class and `t_c` is
    the 90th percentile of the first term on its clean images. It is from [Zheng and Hong
    (2018)](https://papers.nips.cc/paper/2018/file/e7a425c6ece20cbc9056f98699b53c6f-Paper.pdf).

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
        components: The most Gaussians in each class's mixture.
        units: How many hidden units to keep. Those that FGSM moves most are kept.
    """
    return Detector([ClassMixtures(components, layer=layer, units=units)], TailMaximum())


def exm(layer: Layers = ()) -> Detector:
    """Extremal statistics of a convolutional layer, scored by a linear SVM.

    The channels `f` at each position are whitened to `u = W (f - mean)`. The score is
    `w · [min(u), max(u)] + b`, with the extremes taken over positions, and `w` and `b` learned from
    FGSM copies. It follows [Li and Li (2017)](https://arxiv.org/abs/1612.07767), with one SVM in
    place of their cascade.

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
    """
    return Detector([Extremes(layer)], LinearSvm())


def brisque_svm() -> Detector:
    """Natural scene statistics, scored by an SVM with an RBF kernel. It has no options.

    The 36 [BRISQUE](https://doi.org/10.1109/TIP.2012.2214050) features `f` describe the
    distribution of `(luminance - local mean) / (local deviation + 1)` at two scales. The score is
    `Σ w_i * exp(-gamma * ‖f - f_i‖²) + b`, learned from FGSM copies. It is from
    [Kherchouche et al. (2020)](https://ieeexplore.ieee.org/document/9206959).
    """
    return Detector([Brisque()], KernelSvm())
