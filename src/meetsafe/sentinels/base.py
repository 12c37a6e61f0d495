"""The base class of sentinels, which are second classifiers that check the model's label."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from meetsafe.data.images import ImageSet
from meetsafe.data.sources import Source
from meetsafe.detection.alarm_scale import AlarmScale
from meetsafe.models.classifier import Classifier, Execution, Trace
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model
from meetsafe.support.parts import Part
from meetsafe.support.storage import PathLike


@dataclass(frozen=True)
class Request:
    """What `fit` was asked for. Each kind of sentinel reads the arguments that concern it."""

    guarded: Classifier
    source: Source
    detector: str
    backbone: ModelLike | None = None
    sentinels: Sequence[ModelLike] = ()
    smoothing: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    harmless: tuple[int, ...] = ()


class Sentinel(Part):
    """A second network that raises an alarm when it doubts the label that the model gave.

    Attributes:
        classifier: The sentinel's network. It takes the same images as the model.
        name: What its flags are called in verdicts.
        harmless: Classes that it need not tell apart, since they are all harmless.
        scale: The threshold and the unit of each of its alarms.
        agreement: The share of clean images on which it gave the model's answer during the fit.
        argument: The argument of `load` through which its network can be given again.
    """

    argument: ClassVar[str]
    settings: ClassVar[tuple[str, ...]] = ("name", "harmless")
    learned: ClassVar[tuple[str, ...]] = ("agreement",)

    def __init__(self, classifier: Classifier, name: str, harmless: Sequence[int] = ()) -> None:
        super().__init__()
        self.harmless = tuple(harmless)
        self.classifier, self.name, self.scale = classifier, name, AlarmScale()
        self.agreement: float | None = None

    @classmethod
    def build(cls, request: Request) -> list[Self]:
        """Return the sentinels of this kind that the request calls for, not yet fitted."""
        raise NotImplementedError

    @staticmethod
    def load_network(
        model: ModelLike, weights: PathLike | None, device: str | torch.device | None
    ) -> Model:
        return resolve_model(model, weights, device)

    @property
    def names(self) -> list[str]:
        """The name of each of its values. Each value is also an alarm."""
        return [self.name]

    def fit(self, images: ImageSet, logits: Tensor, execution: Execution) -> Tensor:
        """Learn from clean images and the model's logits for them.

        Returns:
            The values that these images would get if the sentinel had not learned from them.
        """
        raise NotImplementedError

    def without(self, rows: Tensor) -> Self:
        """Return the sentinel as it would be had it not learned from these rows of its images."""
        return self

    def class_scores(self, images: Tensor, execution: Execution) -> Tensor:
        """Return the sentinel's score for each image and each of the model's classes."""
        raise NotImplementedError

    def forward(self, scores: Tensor, trace: Trace) -> Tensor:
        """Turn class scores into values, a column for each name. Higher is more suspicious."""
        raise NotImplementedError

    def outputs(self, images: Tensor, execution: Execution) -> Tensor:
        """Return what the sentinel's network gives for the images."""
        return self.classifier.run_with(execution)(images).to(images.device)
