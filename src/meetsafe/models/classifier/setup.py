"""Working out a model's input from the model, the user's options and their images."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypedDict, Unpack

import torch
from torch import nn

from meetsafe.bayes import is_bayesian
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import common_shape, height_and_width, sampled_shapes, with_depth
from meetsafe.data.sources import ArraySource, Source, single_source
from meetsafe.models.class_names import carried_names
from meetsafe.models.classifier.core import Classifier
from meetsafe.models.classifier.layers import watching
from meetsafe.models.classifier.probing import probed
from meetsafe.models.classifier.suitability import calls_in, check_suitable
from meetsafe.models.hubs import timm_geometry
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike, resolve_model
from meetsafe.ops.closeness import agree
from meetsafe.support.feedback import first_line, short_list, warn
from meetsafe.support.storage import PathLike


class InputOptions(TypedDict, total=False):
    """How to load and feed a model.

    Attributes:
        weights: A file of weights to load into a model that is given by name.
        device: Where to put a model that is given by name. By default it is a GPU if there is one.
        mean: What to subtract from pixels in [0, 1], as one number or one for each channel.
        std: What to divide them by then.
        size: The model's input, as one side or as height and width, if the images do not show it.
        depth: How many bits the samples of deep images use, such as 12.
        batch_size: The number of images in a pass. By default their size decides.
    """

    weights: PathLike | None
    device: str | torch.device | None
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None
    size: int | tuple[int, int] | None
    depth: int | None
    batch_size: int | None


def _numbers(values: Any, name: str, least: float) -> tuple[float, ...] | None:
    if values is None:
        return None
    numbers = torch.as_tensor(values, dtype=torch.float64).flatten().tolist()
    if not numbers or not all(least < number < math.inf for number in numbers):
        raise ValueError(f"{name} must be finite{', and positive' * (least == 0)}; got {numbers}")
    return tuple(numbers)


def _geometries(model: Model, source: Source, size: int | tuple[int, int] | None) -> list[Geometry]:
    """Return the input shapes that the model might take, with the likeliest first."""
    if own := model.geometry:
        return [own if size is None else own.at_size(*height_and_width(size))]
    config = _timm_config(model.module)
    if not (published := config and timm_geometry(config)):
        return _from_images(source, size)
    sizes = {height_and_width(size)} if size else {shape[1:] for shape in sampled_shapes(source)}
    usual = [published, replace(published, channels=1)]
    if len(sizes) > 1 or (sides := sizes.pop()) == published.shape[1:]:
        return usual
    if size:
        return _from_images(source, size)
    # Fine-tuning often changes the input size. But images far larger than the published size are
    # probably raw photos, so the published size is tried first.
    if max(sides) > 2 * published.height:
        return usual + _from_images(source, size)
    return _from_images(source, size) + usual


def _timm_config(module: nn.Module) -> dict[str, Any] | None:
    config = getattr(module, "pretrained_cfg", None)
    described = {"mean", "std", "input_size", "interpolation"}
    return config if isinstance(config, dict) and described <= config.keys() else None


def _from_images(source: Source, size: int | tuple[int, int] | None) -> list[Geometry]:
    channels, height, width = common_shape(source, size)
    # Grey files may feed a colour model, and the other way round.
    options = {1: (1, 3), 3: (3, 1)}.get(channels, (channels,))
    return [Geometry(count, height, width) for count in options]


def checked(
    model: Model, geometry: Geometry, seed: int, batch_size: int | None, *, steady: bool = False
) -> Classifier:
    """Probe the model and return it as a classifier. Raise ValueError if it is not one."""
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
    shape = model.takes or geometry.shape
    for name, values in [("mean", model.mean), ("std", model.std)]:
        if values is not None and len(values) not in {1, shape[0]}:
            raise ValueError(f"{name} has {len(values)} values for {shape[0]} channels")
    try:
        return probed(Classifier(model, geometry, seed, batch_size), steady=steady)
    except (RuntimeError, AssertionError, TypeError, IndexError) as error:
        raise ValueError(
            f"the model fails on images shaped {shape}: {first_line(error)}. If it takes "
            "another size, give that with size= (--size)"
        ) from error


def wrap(
    model: ModelLike, images: Any, *, seed: int = 0, **options: Unpack[InputOptions]
) -> tuple[Classifier, Source]:
    """Return a classifier for this model and these images, and the images as one source.

    Raises:
        ValueError: If the images cannot be read, or the model is no classifier of them.
    """
    loaded = _loaded(model, options)
    source = single_source(images, loaded.geometry.channels if loaded.geometry else None)
    make = partial(checked, seed=seed, batch_size=options.get("batch_size"))
    geometries = _geometries(loaded, source, options.get("size"))
    clean = with_depth(geometries[0], source, options.get("depth"))
    geometries = [replace(each, depth=clean.depth, dark=clean.dark) for each in geometries]
    classifier = _first_that_works(partial(make, loaded), geometries)
    return _with_carried_names(_validated(classifier, source, options, warn)), source


@torch.no_grad()
def _with_carried_names(classifier: Classifier) -> Classifier:
    """Take class names from the module, or from one inside it whose logits it passes on."""
    model = classifier.model
    carriers = {p: names for p, m in model.module.named_modules() if (names := carried_names(m))}
    # A hub's loader knows whether the names still apply to the weights.
    if model.class_names or model.hub_name or not carriers:
        return classifier
    outputs: dict[str, torch.Tensor] = {}
    with watching(model.module, carriers, lambda path, *call: outputs.update({path: call[-1]})):
        logits = classifier(classifier.probe()).log_softmax(1)
    for path, output in outputs.items():
        if not path or (
            output.shape == logits.shape and agree(logits, output.to(logits).log_softmax(1), 1e-2)
        ):
            return replace(classifier, model=replace(model, class_names=carriers[path]))
    return classifier


def _validated(
    classifier: Classifier, source: Source | None, options: InputOptions, say: Callable[[str], None]
) -> Classifier:
    """Give a timm module its own normalisation, and refuse a model that is unsuitable."""
    model = classifier.model
    if model.guessed_input and all(options.get(key) is None for key in ("mean", "std")):
        _, height, width = model.takes or classifier.geometry.shape
        say(
            f"the model gets images of {height}x{width} with mean {model.mean} and std "
            f"{model.std}, because {model.guessed_input}; if it was trained otherwise, give mean=, "
            "std= and size= (--mean, --std, --size)"
        )
    if model.no_gradients:
        say(
            f"{model.no_gradients}. It gives no gradients, so only attacks that need none, such "
            "as square and transfer, can test it, and they understate the risk. Audit its guard "
            "with transfer_from= (--transfer-from) set to the model that it was made from"
        )
    if (model.geometry, model.mean, model.std) == (None, None, None) and (
        normalised := _normalised_as_published(classifier, say)
    ):
        classifier = checked(
            normalised, classifier.geometry, classifier.seed, classifier.given_batch_size
        )
    # A checkpoint records its own normalisation, so its input range needs no check.
    is_known = model.trained_on is not None and all(options.get(k) is None for k in ("mean", "std"))
    check_suitable(classifier, None if is_known else source)
    return classifier


def _normalised_as_published(classifier: Classifier, say: Callable[[str], None]) -> Model | None:
    """Return the model with timm's mean and std, if it holds a timm model that gets raw pixels."""
    modules = classifier.model.module.modules()
    if not (configs := {module: config for module in modules if (config := _timm_config(module))}):
        return None
    first = next(
        (c for c in calls_in(classifier) if isinstance(c.module, nn.Conv2d | nn.Linear)), None
    )
    # Anything outside [0, 1] means that the user's own code has normalised the probe.
    if first is None or first.given.min() < 0 or first.given.max() > 1:
        return None
    config = next((c for module, c in configs.items() if first.module in module.modules()), None)
    if config is None:
        return None
    channels, height, width = classifier.model.takes or classifier.geometry.shape
    mean, std = (
        tuple(config[key][: 1 if len(set(config[key])) == 1 else None]) for key in ("mean", "std")
    )
    if {len(mean), len(std)} - {1, channels}:
        say(
            f"the timm model's pretrained_cfg is not for {channels} channels, so it gets pixels in "
            "[0, 1]; if it was trained on normalised ones, give mean= and std= (--mean, --std)"
        )
        return None
    say(
        f"the timm model gets the mean {mean} and std {std} of its pretrained_cfg, on images of "
        f"{height}x{width}; if you trained it otherwise, give mean= and std= (--mean, --std; 0 and "
        "1 for none), or size= (--size)"
    )
    return replace(classifier.model, mean=mean, std=std)


def wrap_sentinel(
    model: ModelLike,
    guarded: Classifier,
    source: Source | None = None,
    **options: Unpack[InputOptions],
) -> Classifier:
    """Return a classifier that takes the guarded model's images and resizes them for this one.

    It is checked as in `wrap`. With the clean images as `source`, its input range is checked too.
    """

    def taking(own: Geometry) -> Classifier:
        resampling = replace(loaded, takes=own.shape)
        return checked(resampling, guarded.geometry, guarded.seed, options.get("batch_size"))

    try:
        if isinstance(model, str | os.PathLike):
            options.setdefault("device", guarded.module_device)
        loaded, like_guarded = _loaded(model, options), ArraySource(guarded.probe(), None)
        sentinel = _first_that_works(taking, _geometries(loaded, like_guarded, options.get("size")))
        sentinel = _validated(sentinel, source, options, lambda text: warn(_about_sentinel(text)))
    except ValueError as error:
        raise ValueError(_about_sentinel(str(error))) from error
    own, other = sentinel.classes.count, guarded.classes.count
    if own != other:
        raise ValueError(f"the sentinel has {own} classes and the model {other}; they must match")
    return sentinel


def _about_sentinel(message: str) -> str:
    """Reword a message about a model, so that it names the sentinel's own options."""
    message = re.sub(r"\b(mean|std|size)=", r"sentinel_\1=", message)
    return "the sentinel: " + re.sub(r"--(mean|std|size)\b", r"--sentinel-\1", message)


def _loaded(model: ModelLike, options: InputOptions) -> Model:
    if unknown := options.keys() - InputOptions.__annotations__.keys():
        raise ValueError(f"unknown option {short_list(sorted(unknown))}")
    loaded = resolve_model(model, options.get("weights"), options.get("device"))
    return replace(
        loaded,
        mean=_numbers(options.get("mean"), "mean", -math.inf) or loaded.mean,
        std=_numbers(options.get("std"), "std", 0) or loaded.std,
    )


def _first_that_works(
    make: Callable[[Geometry], Classifier], geometries: Sequence[Geometry]
) -> Classifier:
    failures = []
    for geometry in geometries:
        try:
            classifier = make(geometry)
        except ValueError as error:
            failures.append(error)
            continue
        if classifier.description.form != "logits":
            warn("the model returns probabilities; logits are recovered from them")
        if classifier.description.is_random and not is_bayesian(classifier.module):
            warn("the model is random in eval mode; its softmax is averaged over seeded passes")
        return classifier
    raise failures[0]
