"""What the training loop needs to know about one way of training."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier.tuning import has_bfloat16


class Trainer(ABC):
    """A network with its loss and optimisers. Subclasses decide the inputs and learning rates.

    Everywhere, `done` is the share of the run that is complete, from 0 to 1.

    Args:
        network: The module whose weights go into the checkpoint, already on its device.
        loss: A module that contains the network, and maps images and targets to one number.
        optimisers: Each parameter group's `lr` is taken as its peak learning rate.
        mixed_precision: Whether to use bfloat16 where the hardware has it.
    """

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module,
        optimisers: Sequence[Optimizer],
        mixed_precision: bool = True,
    ) -> None:
        self.network, self.loss, self.optimisers = network, loss, optimisers
        self.device = next(network.parameters()).device
        self._bfloat16 = mixed_precision and has_bfloat16(self.device)
        self._groups = [(group, group["lr"]) for each in optimisers for group in each.param_groups]

    @abstractmethod
    def rate(self, done: float) -> float:
        """The share of the peak learning rates to use."""

    @abstractmethod
    def inputs(self, images: Tensor, labels: Tensor, done: float) -> tuple[Tensor, Tensor]:
        """Return the images and targets that the loss gets for a batch. Any attack happens here."""

    def after_step(self, images: Tensor, labels: Tensor, step: int, done: float) -> None:  # noqa: B027
        """Called after each update, for a trainer that monitors its network."""

    @torch.enable_grad()
    def step(self, images: Tensor, labels: Tensor, done: float) -> None:
        """Update the weights on one batch."""
        # Within a caller's own autocast, cached casts would outlive the update.
        with torch.autocast(self.device.type, torch.bfloat16, self._bfloat16, cache_enabled=False):
            loss = self.loss(*self.inputs(images, labels, done))
        self.network.zero_grad()
        loss.backward()
        for group, peak in self._groups:
            group["lr"] = peak * self.rate(done)
        for optimiser in self.optimisers:
            optimiser.step()

    def is_finite(self) -> bool:
        return all(weight.isfinite().all() for weight in self.network.parameters())

    def state(self, done: float) -> dict[str, Tensor]:
        """Return what resuming needs beside the weights. Subclasses may add names without a dot."""
        return {
            f"{name}.{part}": value
            for name, weight in self.network.named_parameters()
            for optimiser in self.optimisers
            for part, value in optimiser.state.get(weight, {}).items()
        }

    def restore(self, start: Checkpoint) -> float:
        """Take up the `state` that a checkpoint holds, and return the share done."""
        owners = {
            w: each for each in self.optimisers for g in each.param_groups for w in g["params"]
        }
        for key, value in start.optimiser.items():
            name, dot, part = key.rpartition(".")
            if dot:
                weight = self.network.get_parameter(name)
                # The fused step needs state in its weight's own memory layout.
                like = torch.empty_like(weight if value.ndim else value, device=weight.device)
                owners[weight].state[weight][part] = like.copy_(value)
        return start.step / start.steps
