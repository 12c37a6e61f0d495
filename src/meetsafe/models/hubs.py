"""Models from timm, Hugging Face and torchvision, each with its own preprocessing."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from meetsafe.data.geometry import Geometry, to_pixels
from meetsafe.data.images import height_and_width
from meetsafe.models.class_names import carried_names, real_names
from meetsafe.models.model import Model
from meetsafe.models.weights import load_weights, read_weights, refuse_misfits, resize_heads
from meetsafe.support.feedback import first_line, needing_extra

# Two correct resizers differ by rounding; a different crop or channel order differs by far more.
PREPROCESSING_TOLERANCE = 2 / 255
# The auxiliary heads of the models whose published weights also need `transform_input`.
INCEPTIONS = {"inception_v3": ("AuxLogits",), "googlenet": ("aux1", "aux2")}
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# The mean and std of each family's published models, for a folder that has no processor file.
IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HALVES, PLAIN_PIXELS = ((0.5,), (0.5,)), ((0.0,), (1.0,))
FAMILY_STATISTICS = {
    **dict.fromkeys(("vit", "beit", "bit", "data2vec-vision", "siglip"), HALVES),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), HALVES),
    **dict.fromkeys(("mobilevit", "mobilevitv2"), PLAIN_PIXELS),
    "clip": ((0.481455, 0.457828, 0.408211), (0.26863, 0.261303, 0.275777)),
}
USUAL_SIDE = 224


def _resample(name: str) -> int:
    return Image.Resampling[name.upper()].value


def timm_geometry(config: dict[str, Any]) -> Geometry | None:
    """Return the input that a timm config describes, or None unless it is a resize and crop."""
    channels, height, width = config["input_size"]
    crop, mode = config.get("crop_pct") or 0.875, config.get("crop_mode") or "center"
    scaled = math.floor(height / crop), math.floor(width / crop)
    if mode != "squash" and (mode != "center" or height != width):
        return None
    resize = scaled if mode == "squash" else scaled[0]
    return Geometry(channels, height, width, resize, _resample(config["interpolation"]))


def from_timm(name: str, weights: Path | None) -> Model:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    module: Any = timm.create_model(name, pretrained=weights is None)
    if weights is not None:
        state, heads = read_weights(weights, module), module.pretrained_cfg.get("classifier")
        head = state.get(f"{heads[0] if isinstance(heads, tuple | list) else heads}.weight")
        if head is not None and len(head) != module.num_classes:
            module = timm.create_model(name, num_classes=len(head))
        resize_heads(module, state)
        load_weights(module, weights, state)
    config = resolve_model_data_config(module)
    if (geometry := timm_geometry(config)) is None:
        raise _unsupported(name)
    names = None if weights else carried_names(module)
    if not names and not weights and (subset := infer_imagenet_subset(module)):
        info = ImageNetInfo(subset)
        names = [
            f"{info.index_to_description(index)}, {wordnet_id}"
            for index, wordnet_id in enumerate(info.label_names())
        ]
    return Model(module, None, geometry, config["mean"], config["std"], names)


def from_torchvision(name: str, weights: Path | None) -> Model:
    from torchvision import models

    architecture, _, version = name.partition(".")
    published = models.get_model_weights(architecture)[version.upper() or "DEFAULT"]
    if weights is None:
        module = models.get_model(architecture, weights=published)
    else:
        heads = INCEPTIONS.get(architecture.lower(), ())
        # Fine-tuning starts from the published weights, for which torchvision sets this option.
        options = {"transform_input": True, "init_weights": False} if heads else {}
        module = models.get_model(architecture, **options)
        state = read_weights(weights, module)
        for head in heads:
            if not any(key.startswith(f"{head}.") for key in state):
                module.aux_logits = False
                setattr(module, head, None)
        resize_heads(module, state)
        load_weights(module, weights, state)
    preset = published.transforms()
    side, resample = preset.crop_size[0], _resample(preset.interpolation.value)
    geometry = Geometry(3, side, side, preset.resize_size[0], resample)
    names = None if weights else published.meta["categories"]
    return Model(module, None, geometry, preset.mean, preset.std, names)


def from_hugging_face(name: str, weights: Path | None) -> Model:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    if weights is not None:
        module, names = _fine_tuned_transformer(name, weights)
    else:
        module, loading = AutoModelForImageClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True
        )
        if loading["missing_keys"]:
            raise ValueError(
                f"hf:{name} has no trained classification head; name a fine-tuned model"
            )
        names = carried_names(module)
    has_processor = any(Path(name, file).is_file() for file in PROCESSOR_FILES)
    # A wrapped timm model keeps its preprocessing in its config.
    if Path(name).is_dir() and not has_processor and not hasattr(module.config, "pretrained_cfg"):
        return _with_usual_input(module, names)
    processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def prepared(picture: Image.Image) -> Tensor:
        pixels: Tensor = processor(picture, return_tensors="pt")["pixel_values"][0].double()
        return pixels.flip(0) if takes_bgr else pixels

    if takes_bgr := getattr(processor, "do_flip_channel_order", False):
        module.register_forward_pre_hook(_as_bgr)
    # Processors rescale and normalise in many ways, but black and white show the result.
    black, white = (
        prepared(Image.new("RGB", (64, 64), colour)).flatten(1).median(1).values[:, None, None]
        for colour in ("black", "white")
    )
    blocks = np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    picture = Image.fromarray(blocks).resize((410, 300))
    theirs = (prepared(picture) - black) / (white - black)
    errors = {
        geometry: float((geometry.conform(to_pixels(picture)) - theirs).abs().mean())
        for geometry in _possible_geometries(processor, *theirs.shape[1:])
    }
    geometry = min(errors, key=errors.__getitem__)
    if not errors[geometry] < PREPROCESSING_TOLERANCE:
        raise _unsupported(name)
    mean, std = (
        (values / (white - black)).flatten().round(decimals=6).tolist() for values in (-black, 1)
    )
    return Model(module, None, geometry, mean, std, names)


def _as_bgr(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].flip(1), *inputs[1:]


def _with_usual_input(module: Any, names: list[str] | None) -> Model:
    """Describe a transformer that was saved without its processor, as its family usually is."""
    config = getattr(module.config, "vision_config", module.config)
    family, channels = module.config.model_type, getattr(config, "num_channels", 3)
    height, width = height_and_width(getattr(config, "image_size", USUAL_SIDE))
    if family.startswith("dinov2"):
        # Its config gives the size of its pretraining, not the one that its processor crops to.
        height, width = min(height, USUAL_SIDE), min(width, USUAL_SIDE)
    statistics = FAMILY_STATISTICS.get(family, IMAGENET_STATISTICS)
    mean, std = statistics if channels == 3 else HALVES
    if family.startswith("mobilevit"):
        module.register_forward_pre_hook(_as_bgr)
    guess = f"its folder has no {PROCESSOR_FILES[0]}, and these are usual for {family}"
    geometry = Geometry(channels, height, width)
    return Model(module, None, geometry, mean, std, names, guessed_input=guess)


def _fine_tuned_transformer(name: str, weights: Path) -> tuple[nn.Module, list[str] | None]:
    """Load the architecture with the user's weights, and its class names if they still apply."""
    from transformers import AutoConfig, AutoModelForImageClassification

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device("meta"):
        outline = AutoModelForImageClassification.from_config(config, trust_remote_code=False)
    state, names = read_weights(weights, outline), None
    heads = [key for key, layer in outline.named_modules() if isinstance(layer, nn.Linear)]
    head = state.get(f"{heads[-1]}.weight") if heads else None
    if head is None or len(head) == config.num_labels:
        names = real_names(config.id2label)
    else:
        config.num_labels = len(head)
    # The library saves under older key names than its modules have, and only it can map them.
    module, loading = type(outline).from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=outline.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    refuse_misfits(
        weights,
        missing=sorted(loading["missing_keys"]),
        unexpected=sorted(loading["unexpected_keys"]),
        wrong_shape=sorted(key for key, *_ in loading["mismatched_keys"]),
    )
    return module, names


def _possible_geometries(processor: Any, height: int, width: int) -> Iterator[Geometry]:
    """List the ways in which processors turn their `size` into a resize before the crop."""
    size = dict(processor.size)
    shorter = size.get("shortest_edge")
    sides = (shorter, shorter) if shorter else (size["height"], size["width"])
    resizes = [shorter or sides, sides]
    # ConvNeXt and PoolFormer have a `crop_pct`, and LeViT has a fixed one.
    for scale in (1 / (getattr(processor, "crop_pct", None) or 1), 256 / 224):
        resizes += [int(sides[0] * scale + 1e-9), tuple(int(s * scale + 1e-9) for s in sides)]
    for resize in resizes:
        yield Geometry(3, height, width, resize, int(processor.resample), floor_crop=True)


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
    file = None if weights is None else str(weights.resolve())
    return replace(model, name=name, hub_name=name, weights=file)
