"""Local intrinsic dimensionality (Ma et al. 2018) of hidden units."""

from torch import Tensor

from meetsafe.detection.signals.hidden_units import Neighbourhood
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.neighbours import intrinsic_dimension


class IntrinsicDimension(Neighbourhood):
    kind = "lid"
    names = ("lid",)
    learned = (*Neighbourhood.learned, "at_ties")
    at_ties = 0.0

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        units = self.standardised(images, trace)
        return intrinsic_dimension(units, self.references, self.neighbours, self.at_ties)[:, None]
