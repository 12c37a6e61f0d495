"""Local intrinsic dimensionality (Ma et al. 2018) of hidden units."""

from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.hidden_units import Neighbourhood
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.ops.neighbours import intrinsic_dimension


class IntrinsicDimension(Neighbourhood):
    kind = "lid"
    names = ("lid",)
    learned = (*Neighbourhood.learned, "resolution")
    # In clean deviations: points that are closer than this count as one.
    resolution = 0.01

    def fit(self, fitting: FittingSet) -> None:
        super().fit(fitting)
        # Hidden units often tie. If all neighbours were one point, the estimate would be infinite.
        distinct = ((self.references / self.resolution).round() * self.resolution).unique(dim=0)
        if len(self.references) > len(distinct) > self.neighbours:
            self.references = distinct

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        units = self.standardised(images, trace)
        return intrinsic_dimension(units, self.references, self.neighbours, self.resolution)[
            :, None
        ]
