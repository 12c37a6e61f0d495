"""An optimiser's state as named tensors, for a checkpoint."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


def state_of(network: nn.Module, *optimisers: Optimizer) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": value
        for name, weight in network.named_parameters()
        for optimiser in optimisers
        for part, value in optimiser.state.get(weight, {}).items()
    }


def restore_state(network: nn.Module, stored: Mapping[str, Tensor], *optimisers: Optimizer) -> None:
    owners = {w: each for each in optimisers for g in each.param_groups for w in g["params"]}
    for key, value in stored.items():
        name, _, part = key.rpartition(".")
        weight = network.get_parameter(name)
        # The fused step needs state in its weight's own memory layout.
        like = torch.empty_like(weight if value.ndim else value, device=weight.device)
        owners[weight].state[weight][part] = like.copy_(value)


def check_finite(network: nn.Module, step: int) -> None:
    if not all(weight.isfinite().all() for weight in network.parameters()):
        raise ValueError(f"training diverged by step {step:,}; lower the learning rate")
