"""A module together with what is known about its input and its classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meetsafe.data.geometry import Geometry
from meetsafe.models.architectures import Blueprint
from meetsafe.models.user_code import Neighbours
from meetsafe.ops.devices import constant
from meetsafe.ops.resampling import resampled

ANY_BATCH = 2**31


@dataclass(frozen=True)
class Model:
    """A module, with what is known about its input, its classes and its origin.

    Attributes:
        module: The network.
        name: A name that loads the model again without running the user's code, if there is one.
        geometry: Its input shape, and how images are resized and cropped to it.
        mean: What is subtracted from pixels in [0, 1].
        std: What they are then divided by.
        class_names: The name of each output.
        trained_on: The hashes of its training images.
        batch_limits: The fewest and the most images that the module takes in one call.
        blueprint: The description of a built-in architecture, from which it can be built again.
        hub_name: The name of a hub's architecture, from which it can be built again.
        takes: The module's own input shape, if batches must be resized for it.
        smoothing: The standard deviation of the noise that `harden` trained it under.
        neighbours: The folder of the user's Python file that built it.
        weights: The file of weights that goes with `name`, if one was given.
        guessed_input: Why its size, mean and std are only a guess, if they are.
        no_gradients: Why it gives no gradients, if that was found out while loading it.
        private: Whether only MeetSafe holds the module, so that no other code can change it.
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
    weights: str | None = None
    guessed_input: str = ""
    no_gradients: str = ""
    private: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # The folder is unpickled first, because the module's classes may be defined in it.
        return {"neighbours": self.neighbours} | vars(self)

    def normalised(self, images: Tensor) -> Tensor:
        """Return the module's input. It is always a copy, since a module may change it in place."""
        if self.takes is not None:
            images = resampled(images, self.takes)
        if self.mean is None and self.std is None:
            return images.clone()
        mean, std = (
            constant(images, tuple(values)).view(-1, 1, 1)
            for values in (self.mean or (0.0,), self.std or (1.0,))
        )
        return (images - mean) / std

    def one_batch(self, images: Tensor) -> Tensor:
        """Cut or pad the images to a batch size that the module takes."""
        fewest, most = self.batch_limits
        if torch.compiler.is_exporting() or fewest <= len(images) <= most:
            return images
        if len(images) > most:
            return images[:most]
        return torch.cat([images, images[:1].expand(fewest - len(images), -1, -1, -1)])
