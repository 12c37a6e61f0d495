"""The base class of signals."""

from collections.abc import Sequence
from typing import ClassVar, Self

from torch import Tensor

from meetsafe.detection.fitting_set import FittingSet
from meetsafe.models.classifier import Classifier, Trace
from meetsafe.support.parts import Part


class Signal(Part):
    """Measures something about each image, differentiably. Higher values are more suspicious.

    Attributes:
        names: A name for each column that it gives, or one name for all of them.
        memorises: Whether the images that it was fitted on get unusual values. The head is then
            fitted on other images.
        tolerates_rounding: Whether it may be measured on a faster copy of the model, which may
            run in bfloat16.
        least_worth: If above 0, a guard with a pretrained backbone drops the signal unless it
            catches this much more of some attack. The number stands for what the signal costs.
    """

    names: ClassVar[tuple[str, ...]]
    memorises: ClassVar[bool] = False
    tolerates_rounding: ClassVar[bool] = False
    least_worth: ClassVar[float] = 0.0

    @property
    def width(self) -> int:
        """The number of columns that it gives."""
        return len(self.names)

    @property
    def layers(self) -> tuple[str, ...]:
        """The layers that it needs in `trace.features`."""
        return ()

    @property
    def keyed(self) -> bool:
        """Whether its values depend on random numbers that a secret decides."""
        return False

    def redrawn(self) -> Self:
        """Return the signal as an attacker without its secret runs it, with new draws each call."""
        return self

    def fit(self, fitting: FittingSet, /) -> None:
        """Learn from clean images. Gradients are off.

        Args:
            fitting: The classifier and the clean images.
        """

    def views(self, images: Tensor) -> Sequence[Tensor]:
        """Make the changed copies of the images whose logits the signal needs.

        Args:
            images: Floats in [0, 1], shaped (N, C, H, W).

        Returns:
            One batch for each view. By default there are none.
        """
        return ()

    def view_logits(self, images: Tensor, trace: Trace, classifier: Classifier) -> Sequence[Tensor]:
        """Get the logits of the views, reusing those in the trace if it has them.

        Args:
            images: The images that `forward` was given.
            trace: The model's pass over these images.
            classifier: The model, which is run on any view that the trace lacks.

        Returns:
            Logits shaped (N, classes) for each batch that `views` gives.
        """
        return trace.views.get(self) or [classifier(view) for view in self.views(images)]

    def forward(self, images: Tensor, trace: Trace, classifier: Classifier) -> Tensor:
        """Measure a batch.

        Args:
            images: Floats in [0, 1], shaped (N, C, H, W).
            trace: The model's pass over these images.
            classifier: The model, for any further pass.

        Returns:
            The values, shaped (N, width).
        """
        raise NotImplementedError
