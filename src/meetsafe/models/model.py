"""A module together with what is known about its input and its classes."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from meetsafe.data.geometry import Geometry


@dataclass(frozen=True)
class Model:
    """`name` is set only when it is enough to load the model again and runs no user's code."""

    module: nn.Module
    name: str | None = None
    geometry: Geometry | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    class_names: Sequence[str] | None = None
