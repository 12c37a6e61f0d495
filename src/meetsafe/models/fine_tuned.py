"""A timm network under a new head, which is what `harden` makes of a pretrained backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.models.architectures import Blueprint
from meetsafe.ops.resampling import resampled

PREFIX = "timm:"


def headless(network: Any, size: tuple[int, int]) -> Any:
    """Remove a timm network's classifier and set its input size, in place."""
    network.reset_classifier(0)
    if hasattr(network, "set_input_size"):
        network.set_input_size(img_size=size)
    return network


class FineTuned(nn.Module):
    """Takes pixels in [0, 1] of any size. Building it downloads nothing."""

    mean: Tensor
    std: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        import timm

        super().__init__()
        architecture = blueprint.architecture.removeprefix(PREFIX)
        # Any other name could make timm fetch from a hub that the file chooses.
        if architecture not in timm.list_models() or blueprint.size is None:
            raise ValueError(f"this version of timm has no architecture {architecture!r}")
        height, width = blueprint.size
        self.size = height, width
        self.body = headless(timm.create_model(architecture, num_classes=0), self.size)
        self.head = nn.Linear(self.body.head_hidden_size, blueprint.classes)
        self.register_buffer("mean", torch.zeros(3, 1, 1))
        self.register_buffer("std", torch.ones(3, 1, 1))

    def features(self, images: Tensor) -> Tensor:
        if images.shape[2] < self.size[0]:
            images = F.interpolate(images, self.size, mode="bicubic")
        inputs = (resampled(images, (3, *self.size)) - self.mean) / self.std
        features: Tensor = self.body(inputs.to(next(self.body.parameters()).dtype))
        return features.float()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(images))
        return logits
