"""The networks that we train: ResNets and VGGs adapted to small images, and the sentinel."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from meetsafe.support.registry import Registry

Stages = tuple[dict[str, nn.Module], int]


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return [conv, nn.BatchNorm2d(outputs)]


class Residual(nn.Module):
    """A residual block. `plan` lists (channels, kernel size); the first 3x3 takes the stride."""

    def __init__(self, inputs: int, plan: Sequence[tuple[int, int]], stride: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channels, strided = inputs, [side for _, side in plan].index(3)
        for place, (outputs, side) in enumerate(plan):
            layers += _convolution(channels, outputs, side, stride if place == strided else 1)
            layers.append(nn.ReLU(inplace=True))
            channels = outputs
        self.body = nn.Sequential(*layers[:-1])
        # Each block starts as its shortcut (Goyal et al. 2017), so short schedules converge.
        nn.init.zeros_(self.body.get_parameter(f"{len(self.body) - 1}.weight"))
        same = stride == 1 and channels == inputs
        self.shortcut = nn.Sequential(*([] if same else _convolution(inputs, channels, 1)))
        self.stride = stride

    def forward(self, maps: Tensor) -> Tensor:
        # The same as striding the 1x1 convolution, whose weight gradient corrupts memory on a CPU
        # when it is narrow and channels-last (seen in PyTorch 2.14).
        skipped = maps[..., :: self.stride, :: self.stride]
        return torch.relu_(self.body(maps) + self.shortcut(skipped))


def _resnet(depths: Sequence[int], bottleneck: bool, channels: int, base: int) -> Stages:
    stages: dict[str, nn.Module] = {
        "stem": nn.Sequential(*_convolution(channels, base, 3), nn.ReLU())
    }
    channels = base
    for index, depth in enumerate(depths):
        inner, blocks = base * 2**index, []
        plan = [(inner, 1), (inner, 3), (4 * inner, 1)] if bottleneck else [(inner, 3)] * 2
        for place in range(depth):
            blocks.append(Residual(channels, plan, 2 if index and not place else 1))
            channels = plan[-1][0]
        stages[f"stage{index + 1}"] = nn.Sequential(*blocks)
    return stages, channels


def _vgg(depths: Sequence[int], channels: int, base: int) -> Stages:
    stages: dict[str, nn.Module] = {}
    for index, depth in enumerate(depths):
        layers: list[nn.Module] = []
        for _ in range(depth):
            outputs = base * min(8, 2**index)
            layers += [*_convolution(channels, outputs, 3), nn.ReLU(inplace=True)]
            channels = outputs
        stages[f"stage{index + 1}"] = nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True))
    return stages, channels


class Skip(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, maps: Tensor) -> Tensor:
        changed = maps
        for layer in self:
            changed = layer(changed)
        return maps + changed


def _sentinel(channels: int, base: int) -> Stages:
    """The first layer halves the image, as robust features are coarse and large maps are slow."""

    def unit(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, side, stride, 1, bias=False)
        return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.SiLU())

    stages: dict[str, nn.Module] = {}
    for index, depth in enumerate((1, 2, 1)):
        outputs = base * 2**index
        entry = unit(channels, outputs, 3 if index else 4, stride=2)
        body = Skip(*(unit(outputs, outputs) for _ in range(depth)))
        stages[f"stage{index + 1}"], channels = nn.Sequential(entry, body), outputs
    return stages, channels


BODIES: Registry[Stages] = Registry(
    "architecture",
    {
        "resnet18": partial(_resnet, (2, 2, 2, 2), False),
        "resnet50": partial(_resnet, (3, 4, 6, 3), True),
        "vgg13": partial(_vgg, (2, 2, 2, 2, 2)),
        "vgg16": partial(_vgg, (2, 2, 3, 3, 3)),
        "vgg19": partial(_vgg, (2, 2, 4, 4, 4)),
        "sentinel": _sentinel,
    },
)


@dataclass(frozen=True)
class Blueprint:
    """How to build a network.

    `width` scales every layer. A `reversed` network learns a low output for the true class. Only
    an architecture from timm has a `size`, to which it brings its input.
    """

    architecture: str
    width: float
    channels: int
    classes: int
    reversed: bool = False
    size: tuple[int, int] | None = None


class Network(nn.Module):
    """Takes pixels in [0, 1], and gives logits whose highest is the prediction."""

    mean: Tensor
    std: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        base = max(1, round(64 * blueprint.width))
        stages, features = BODIES.make(
            blueprint.architecture, channels=blueprint.channels, base=base
        )
        self.register_buffer("mean", torch.zeros(blueprint.channels, 1, 1))
        self.register_buffer("std", torch.ones(blueprint.channels, 1, 1))
        self.body, self.head = (
            nn.Sequential(OrderedDict(stages)),
            nn.Linear(features, blueprint.classes),
        )
        self.sign = -1.0 if blueprint.reversed else 1.0

    def forward(self, images: Tensor) -> Tensor:
        outputs: Tensor = self.head(self.body((images - self.mean) / self.std).mean((2, 3)))
        return self.sign * outputs
