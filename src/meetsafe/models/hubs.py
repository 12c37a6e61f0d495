"""Models from timm, Hugging Face and torchvision, each with its own preprocessing."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from meetsafe.data.geometry import Geometry, to_pixels
from meetsafe.models.model import Model
from meetsafe.models.weights import load_weights, read_weights
from meetsafe.support.feedback import first_line, needing_extra

# Two correct resizers differ by rounding; a different crop or channel order differs by far more.
PREPROCESSING_TOLERANCE = 2 / 255


def _fine_tuned(build: Callable[..., nn.Module], weights: Path) -> nn.Module:
    """The architecture with the user's weights, and as many classes as they have."""
    module = build()
    heads = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    head = read_weights(weights, module).get(f"{heads[-1]}.weight") if heads else None
    if head is not None:
        module = build(num_classes=len(head))
    load_weights(module, weights)
    return module


def _resample(name: str) -> int:
    return Image.Resampling[name.upper()].value


def from_timm(name: str, weights: Path | None) -> Model:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    def build(**options: Any) -> Any:
        return timm.create_model(name, pretrained=weights is None, **options)

    module: Any = build() if weights is None else _fine_tuned(build, weights)
    config = resolve_model_data_config(module)
    channels, height, width = config["input_size"]
    scaled = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    if config["crop_mode"] != "squash" and (config["crop_mode"] != "center" or height != width):
        raise _unsupported(name)
    resize = scaled if config["crop_mode"] == "squash" else scaled[0]
    names = None if weights else module.pretrained_cfg.get("label_names")
    if not names and not weights and (subset := infer_imagenet_subset(module)):
        info = ImageNetInfo(subset)
        names = [
            f"{info.index_to_description(index)}, {wordnet_id}"
            for index, wordnet_id in enumerate(info.label_names())
        ]
    geometry = Geometry(channels, height, width, resize, _resample(config["interpolation"]))
    return Model(module, None, geometry, config["mean"], config["std"], names)


def from_torchvision(name: str, weights: Path | None) -> Model:
    from torchvision import models

    architecture, _, version = name.partition(".")
    published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    if weights is None:
        module = models.get_model(architecture, weights=published)
    else:
        module = _fine_tuned(lambda **options: models.get_model(architecture, **options), weights)
    preset = published.transforms()
    side, resample = preset.crop_size[0], _resample(preset.interpolation.value)
    geometry = Geometry(3, side, side, preset.resize_size[0], resample)
    names = None if weights else published.meta["categories"]
    return Model(module, None, geometry, preset.mean, preset.std, names)


def from_hugging_face(name: str, weights: Path | None) -> Model:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    module, loading = AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, output_loading_info=True
    )
    if weights is not None:
        load_weights(module, weights)
    elif loading["missing_keys"]:
        raise ValueError(f"hf:{name} has no trained classification head; name a fine-tuned model")
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    normalises = getattr(processor, "do_normalize", False)
    model = Model(
        module,
        geometry=_processor_geometry(processor),
        mean=processor.image_mean if normalises else (0.0,),
        std=processor.image_std if normalises else (1.0,),
        class_names=[module.config.id2label[index] for index in range(module.config.num_labels)],
    )
    if not _agrees_with(processor, model):
        raise _unsupported(name)
    return model


def _processor_geometry(processor: Any) -> Geometry:
    size = dict(processor.size)
    shorter = size.get("shortest_edge")
    height, width = (shorter, shorter) if shorter else (size["height"], size["width"])
    resize = shorter or (height, width)
    if getattr(processor, "do_center_crop", False):
        height, width = processor.crop_size["height"], processor.crop_size["width"]
    elif shorter and getattr(processor, "crop_pct", None):
        # ConvNeXt's processor crops below 384 pixels and squashes from there up.
        resize = int(shorter / processor.crop_pct) if shorter < 384 else (shorter, shorter)
    return Geometry(3, height, width, resize, int(processor.resample), floor_crop=True)


def _agrees_with(processor: Any, model: Model) -> bool:
    """Whether our reading of the processor's settings gives the processor's own pixels."""
    assert model.geometry is not None
    blocks = np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks).resize((410, 300))
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (model.mean, model.std))
    theirs = processor(picture, return_tensors="pt")["pixel_values"][0] * std + mean
    ours = model.geometry.conform(to_pixels(picture))
    return theirs.shape == ours.shape and bool(
        (theirs - ours).abs().mean() < PREPROCESSING_TOLERANCE
    )


def _unsupported(name: str) -> ValueError:
    return ValueError(
        f"{name} prepares images by more than a resize, a centre crop and a mean and std; wrap it "
        "in a module that takes pixels in [0, 1] and give that as file.py:function"
    )


HUBS = {"timm": from_timm, "hf": from_hugging_face, "torchvision": from_torchvision}


def is_hub_name(name: str) -> bool:
    return name.partition(":")[0] in HUBS and ":" in name


def from_hub(name: str, weights: Path | None = None) -> Model:
    hub, _, identifier = name.partition(":")
    try:
        with needing_extra(hub):
            model = HUBS[hub](identifier, weights)
    except Exception as error:  # Each hub has its own errors for a bad name or a failed download.
        raise ValueError(f"cannot load {name}: {first_line(error)}") from error
    if hub == "hf" and Path(identifier).is_dir():
        name = f"hf:{Path(identifier).resolve()}"
    return replace(model, name=None if weights else name, hub_name=name)
