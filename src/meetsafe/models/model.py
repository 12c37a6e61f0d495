"""A module together with what is known about its input and its classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from meetsafe.data.geometry import Geometry
from meetsafe.models.architectures import Blueprint
from meetsafe.models.user_code import Neighbours

ANY_BATCH = 2**31


@dataclass(frozen=True)
class Model:
    """`name` is set only when it is enough to load the model again and runs no user's code.

    `trained_on` holds the hashes of its training images, if they are known.
    `batch_limits` are the fewest and the most images that the module takes in one call.
    `blueprint` or `hub_name` can build its architecture again, without its weights.
    `takes` is the module's own input shape, if batches must be resampled for it.
    `smoothing` is the deviation of the noise that `harden` trained it under.
    `neighbours` is the folder of the file that built it, if the user named one.
    """

    module: nn.Module
    name: str | None = None
    geometry: Geometry | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    class_names: Sequence[str] | None = None
    trained_on: Tensor | None = None
    batch_limits: tuple[int, int] = (1, ANY_BATCH)
    blueprint: Blueprint | None = None
    hub_name: str | None = None
    takes: tuple[int, int, int] | None = None
    smoothing: float = 0.0
    neighbours: Neighbours | None = None

    def __getstate__(self) -> dict[str, Any]:
        # The folder is unpickled first, because the module's classes may be defined in it.
        return {"neighbours": self.neighbours} | vars(self)
