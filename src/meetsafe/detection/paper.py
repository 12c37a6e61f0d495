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
    """MS-8: a Gaussian mixture over hidden-unit density, squeezing and whitening. Three passes.

    `without` leaves out one of the three, as the paper's ablation does.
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
    density = Reachability(neighbours, bags, layer=layer, units=units, pool=pool, pooled=pooled)
    return Detector([density], TailMaximum())


def squeezing(bits: int = 0) -> Detector:
    return Detector([Squeezing(bits)], TailMaximum())


def whitening(units: int = 10, pool: int = 500, literal: bool = False) -> Detector:
    return Detector([Whitening(units, pool, literal)], TailMaximum())
