"""How much of the paper to run, and how each scale departs from it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.adaptive import Adaptive
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.perc_al import PercAl
from meetsafe.attacks.shadow import Shadow
from meetsafe.ops.squeezers import to_bytes
from meetsafe.papers.base import BaseScale
from meetsafe.support.choices import REGIMES
from meetsafe.training.recipe import Recipe


class Setup(NamedTuple):
    """One of the paper's 15 models, by the paper's names."""

    data: str
    model: str
    regime: str

    def __str__(self) -> str:
        return " ".join(self)


EVERY_SCALE = (
    "The paper has no public code. docs/methods.md lists our choices where it is silent.",
    "Detectors are fitted and calibrated on test images that are never attacked, where the paper "
    "uses training images. Signals take the model's predictions as labels.",
    "Accuracy is at a conformal 10% alarm rate. The paper's threshold probably varied, since its "
    "cells pass 0.95; results.json also has the optimistic best accuracy at 10% or fewer alarms.",
    "Each cell is one run. Repeat with --seed for intervals.",
)


@dataclass(frozen=True)
class Scale(BaseScale):
    """`recipes` is keyed by data set and model. `space` gives the units of the l2 radius.

    If there are `detectors`, no others are run.
    """

    recipes: Mapping[tuple[str, str], Recipe]
    space: str = "auto"
    detectors: Collection[str] | None = None
    white_box: int | None = None
    white_cw: CarliniWagner = field(default_factory=CarliniWagner)
    perc_al: PercAl = field(default_factory=PercAl)
    shadow: Shadow = field(default_factory=Shadow)
    adaptive: Adaptive = field(default_factory=Adaptive)

    @property
    def setups(self) -> list[Setup]:
        return [Setup(*pair, regime) for pair in self.recipes for regime in REGIMES]

    def recipe(self, setup: Setup, seed: int) -> Recipe:
        own = self.recipes[setup.data, setup.model]
        return replace(own, regime=setup.regime, space=self.space, seed=seed)

    def stand_in(self, demo_images: Tensor) -> Tensor:
        """Tint the images, and shrink them to 12 pixels."""
        tints = torch.rand(len(demo_images), 3, 1, 1, generator=torch.Generator().manual_seed(0))
        return to_bytes(F.interpolate(demo_images, 12, mode="area") * (0.6 + 0.4 * tints))


_SHORT = Recipe(
    "resnet18",
    0.25,
    epochs=2,
    batch_size=128,
    optimiser="adamw",
    learning_rate=0.006,
    warmup=0.2,
    weight_decay=0.05,
)

PAPER = Scale(
    "paper",
    EVERY_SCALE,
    {
        **{(data, "resnet50"): Recipe() for data in ("cifar10", "mnist", "stl10", "tiny-imagenet")},
        ("cifar10", "vgg13"): Recipe("vgg13"),
    },
    fitted=5000,
)
SMALL = Scale(
    "small",
    (
        "C&W takes 3 rounds of 60 steps and white-box C&W 3 of 50, each from a weight of 0.1. "
        "PerC-AL takes 150 steps, Shadow 100, and each search of adaptive 20, toward 3 classes, "
        "without Square.",
        *EVERY_SCALE,
    ),
    {
        ("cifar10", "resnet50"): _SHORT,
        ("cifar10", "vgg13"): replace(_SHORT, architecture="vgg13", epochs=4, learning_rate=0.003),
        ("mnist", "resnet50"): replace(
            _SHORT, width=0.125, epochs=1, learning_rate=0.01, flip=False
        ),
    },
    own_models=(
        "Only MNIST and CIFAR-10 are run.",
        "A ResNet-18 stands in for ResNet-50, at 1/4 width for CIFAR-10 and 1/8 for MNIST. VGG-13 "
        "has 1/4 width.",
        "Training takes 2 epochs (VGG-13 4, MNIST 1) in place of 150, with AdamW in place of SGD, "
        "batches of 128, a warm-up, and no mirroring of digits.",
    ),
    fitted=2000,
    clean=1000,
    attacked=128,
    white_box=32,
    cw=CarliniWagner(60, 3, weight=0.1),
    white_cw=CarliniWagner(50, 3, weight=0.1),
    perc_al=PercAl(150),
    shadow=Shadow(100),
    adaptive=Adaptive(20, 0, 3),
)
SMOKE = Scale(
    "smoke",
    (
        "This scale only shows that everything runs. Its figures mean nothing.",
        "Attacks take a few steps.",
        *EVERY_SCALE,
    ),
    {("cifar10", "resnet50"): replace(_SHORT, width=0.0625, epochs=3, batch_size=64)},
    own_models=(
        "The demo's Fashion-MNIST images, tinted and shrunk to 12 pixels, stand in for "
        "CIFAR-10, and a ResNet-18 at 1/16 width for ResNet-50.",
    ),
    fitted=160,
    clean=100,
    attacked=16,
    white_box=4,
    cw=CarliniWagner(10, 1, weight=1.0),
    white_cw=CarliniWagner(3, 1, weight=1.0),
    perc_al=PercAl(10),
    shadow=Shadow(10),
    adaptive=Adaptive(1, 0, 0),
)
SCALES = {scale.name: scale for scale in (SMOKE, SMALL, PAPER)}
