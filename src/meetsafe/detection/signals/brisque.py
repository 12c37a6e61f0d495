"""Natural scene statistics, which need nothing of the model."""

from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.base import Signal
from meetsafe.detection.signals.lrd import Reachability
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.brisque import FEATURES, brisque_features


class Brisque(Signal):
    """Gives all 36 BRISQUE features, for a head to learn from."""

    kind = "brisque"
    names = ("brisque",)

    @property
    def width(self) -> int:
        return FEATURES

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        return brisque_features(images)


class BrisqueReachability(Reachability):
    """Measures LRD on the BRISQUE features instead of hidden units."""

    kind = "lrd-brisque"
    names = ("lrd-brisque",)

    @property
    def layers(self) -> tuple[str, ...]:
        return ()

    def choose_layer(self, fitting: FittingSet) -> None:
        self.chosen_layer = "brisque"

    def all_units(self, images: Tensor, trace: Trace) -> Tensor:
        return brisque_features(images)
