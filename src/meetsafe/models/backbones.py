"""Pretrained networks that a sentinel can be built on."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from meetsafe.data.geometry import Geometry
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model

# Both are ImageNet classifiers under the Apache-2.0 licence.
TRANSFORMER = "timm:vit_small_patch16_224.augreg_in21k_ft_in1k"
CONVOLUTIONAL = "timm:efficientnet_b0.ra_in1k"
# What `harden` fine-tunes, from the cheapest on. They learned from varied photos without labels,
# and are under the Apache-2.0 licence too.
TO_HARDEN = ("timm:vit_small_patch14_dinov2.lvd142m", "timm:vit_base_patch14_dinov2.lvd142m")
AUTO = "auto"
# Smaller images are too unlike those that the backbones were trained on.
PHOTO_SIDE = 96
# A vision transformer sees this many patches a side, which costs about half of its usual 14.
PATCHES = 10


def is_photo(geometry: Geometry) -> bool:
    return geometry.channels in (1, 3) and min(geometry.height, geometry.width) >= PHOTO_SIDE


def unlike(model: nn.Module) -> str:
    """Name a backbone of another family than the model, so that attacks carry over to it less."""
    kinds = {type(layer).__name__ for layer in model.modules()}
    is_transformer = all(any(word in kind for kind in kinds) for word in ("Attention", "LayerNorm"))
    return CONVOLUTIONAL if is_transformer else TRANSFORMER


def pretrained(backbone: ModelLike, device: str | torch.device | None) -> Model:
    """Load a model name, or a folder with timm's config.json and model.safetensors.

    Raises:
        ValueError: The backbone cannot be had. The message says how to give a local copy.
    """
    if not isinstance(backbone, str | os.PathLike):
        return resolve_model(backbone)
    if Path(backbone).is_dir():
        backbone = f"timm:local-dir:{Path(backbone).resolve()}"
    try:
        return resolve_model(backbone, device=device)
    except ValueError as error:
        raise ValueError(
            f"the sentinel's backbone is not available: {error}. With no network, download it "
            "elsewhere from timm's pages on Hugging Face, and give the folder with its config.json "
            "and model.safetensors as backbone= (--backbone). Or make do with a weaker guard, "
            "with backbone=None (--backbone none)"
        ) from error


def load_backbone(backbone: ModelLike, device: str | torch.device | None) -> Model:
    """Load a backbone as `pretrained` does, and give a named one the size that it is used at."""
    model = pretrained(backbone, device)
    if model.geometry is None or not isinstance(backbone, str | os.PathLike):
        return model
    if type(model.module).__name__ == "VisionTransformer" and hasattr(model.module, "pos_embed"):
        return replace(model, takes=(model.geometry.channels, *_fewer_patches(model.module)))
    return replace(model, takes=model.geometry.shape)


@torch.no_grad()
def _fewer_patches(network: Any) -> tuple[int, int]:
    """Shrink a timm transformer's grid of patches in place, and return its new input size."""
    height, width = (PATCHES * side for side in network.patch_embed.patch_size)
    rows, columns = network.patch_embed.grid_size
    grid = network.pos_embed[0, -rows * columns :].T.reshape(1, -1, rows, columns).cpu().double()
    network.set_input_size(img_size=(height, width))
    # timm has just done this in float32. Rounded from float64, it has the same bits on every
    # machine, and so the same fingerprint.
    resized = F.interpolate(grid, PATCHES, mode="bicubic", antialias=True).half()
    network.pos_embed[0, -(PATCHES**2) :] = resized.flatten(2)[0].T.to(network.pos_embed)
    return height, width
