"""MeetSafe (Stenhuis et al. 2025), and each of its three scores alone."""

from meetsafe.detection.base import Detector
from meetsafe.detection.heads.mixture import Mixture
from meetsafe.detection.heads.tail_maximum import TailMaximum
from meetsafe.detection.signals.hidden_units import Layers
from meetsafe.detection.signals.lrd import Reachability
from meetsafe.detection.signals.squeezing import Squeezing
from meetsafe.detection.signals.whitening import Whitening


def meetsafe(
    layer: Layers = (),
    components: int = 8,
    neighbours: int = 8,
    bags: int = 10,
    units: int = 10,
    pool: int = 500,
    pooled: bool = False,
    bits: int = 0,
    literal: bool = False,
    without: str = "",
) -> Detector:
    """The MeetSafe detector, a Gaussian mixture over three scores.

    An image's `lrd`, `squeezing` and `whitening` scores form a vector `h`. Its score is
    `-log Σ weight_i * N(h; mean_i, covariance_i)`, under a mixture fitted to clean images. This is
    equation 6 of [Stenhuis et al. (2025)](https://doi.org/10.3389/fcomp.2025.1631561).
    It takes three passes through the model.

    Args:
        layer: As for `lrd`.
        components: The number of Gaussians in the mixture.
        neighbours: As for `lrd`.
        bags: As for `lrd`.
        units: As for `lrd` and `whitening`.
        pool: As for `lrd` and `whitening`.
        pooled: As for `lrd`.
        bits: As for `squeezing`.
        literal: As for `whitening`.
        without: A score to leave out: "lrd", "squeezing" or "whitening".
    """
    density = Reachability(neighbours, bags, layer=layer, units=units, pool=pool, pooled=pooled)
    signals = [density, Squeezing(bits), Whitening(units, pool, literal)]
    if without not in {"", *(signal.kind for signal in signals)}:
        raise ValueError(f"without must be lrd, squeezing or whitening, not {without!r}")
    return Detector([signal for signal in signals if signal.kind != without], Mixture(components))


def lrd(
    layer: Layers = (),
    neighbours: int = 8,
    bags: int = 10,
    units: int = 10,
    pool: int = 500,
    pooled: bool = False,
) -> Detector:
    """Local reachability density, which is low where few clean images have similar hidden units.

    The score of units `a` is `1 / LRD = mean(max(kdist(b), ‖a - b‖))` over their `k` nearest clean
    neighbours `b`, where `kdist(b)` is the distance from `b` to its own `k`-th neighbour. See
    equations 2 and 3 of [Stenhuis et al. (2025)](https://doi.org/10.3389/fcomp.2025.1631561).

    Args:
        layer: The layer to read, or several to choose from. By default it is the block of the
            model whose mean output FGSM moves most.
        neighbours: The number `k` of nearest clean images.
        bags: The number of random subsets of the units that the score is averaged over.
        units: How many hidden units to keep. Those that FGSM moves most are kept.
        pool: How many random units to choose them from.
        pooled: Use each channel's mean over all positions as a unit.
    """
    density = Reachability(neighbours, bags, layer=layer, units=units, pool=pool, pooled=pooled)
    return Detector([density], TailMaximum())


def squeezing(bits: int = 0) -> Detector:
    """Feature squeezing, which measures how much the answer changes when detail is removed.

    The score is `max(‖p(x) - p(round(x))‖₁, ‖p(x) - p(median(x))‖₁)`, where `p` is the softmax,
    `round` keeps fewer bits and `median` is a 2x2 filter. It is from
    [Xu et al. (2018)](https://arxiv.org/abs/1704.01155).

    Args:
        bits: The bits that each value is rounded to. At 0, it is 1 for line art and otherwise 5.
    """
    return Detector([Squeezing(bits)], TailMaximum())


def whitening(units: int = 10, pool: int = 500, literal: bool = False) -> Detector:
    """Whitening, which finds changes along the directions in which clean images vary least.

    The score is the variance over `i` of `v_i · (x - mean) / sqrt(variance_i)`, where the `v_i` are
    principal directions of the clean images. It is from
    [Hendrycks and Gimpel (2017)](https://arxiv.org/abs/1608.00530).

    Args:
        units: How many directions to keep. Those that FGSM moves most are kept.
        pool: How many of the lowest-variance directions to choose them from.
        literal: Whiten as Algorithm 1 is printed: along the leading directions, with no centring
            or scaling.
    """
    return Detector([Whitening(units, pool, literal)], TailMaximum())
