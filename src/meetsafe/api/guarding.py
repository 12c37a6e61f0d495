"""Making, opening and exporting guards."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, Unpack

import torch

from meetsafe.api.options import FitOptions, SentinelOptions, checked_seed, sorted_options
from meetsafe.data.sources import single_source
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.file import Given, read_guard
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.split import parse_rate
from meetsafe.models.classifier import InputOptions, plain_mode, wrap
from meetsafe.models.classifier.naming import ClassList, harmless_classes, named
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.base import Request
from meetsafe.sentinels.registry import SENTINELS
from meetsafe.support.feedback import needing_extra
from meetsafe.support.storage import PathLike


@plain_mode()
def fit(
    model: ModelLike,
    clean_images: Any,
    alarm_rate: float | str = 0.05,
    *,
    detector: str = "default",
    backbone: ModelLike | None = "auto",
    sentinel: ModelLike | Sequence[ModelLike] | None = None,
    smoothing: float | None = None,
    class_names: Sequence[str] | None = None,
    harmless: ClassList | None = None,
    labels: Any = None,
    seed: int = 0,
    exact: bool = False,
    verbose: bool = True,
    **options: Unpack[FitOptions],
) -> Guard:
    """Build a guard from clean images that the model never trained on.

    Args:
        model: An `nn.Module` that takes floats in [0, 1] shaped (N, C, H, W), or a model name.
        clean_images: A tensor, an array, PIL images, paths, a folder, a Dataset or a DataLoader.
        alarm_rate: The share of clean images that may be flagged, as 0.05 or "5%".
        detector: The name of a detector.
        backbone: The pretrained network from which a sentinel is built: a model name, a module, or
            a folder with a timm model. With "auto", the `default` detector downloads one if the
            model takes images of at least 96 pixels. With None, there is no such sentinel.
        sentinel: A robust classifier over the same classes, such as one from `harden`, or a list
            of them.
        smoothing: The deviation of the noise under which the sentinel judges, so that `audit` can
            certify the guard. By default it is the noise that `harden` trained it under.
        class_names: The name of each of the model's classes, in its order. By default they are
            the model's own, or those of the class folders.
        harmless: The classes, by name or index, that a filter lets through. Only an image with
            such a label can then be flagged, and the alarm rate holds among those images.
        labels: The true classes. They are only used to print the model's accuracy, and to check
            that the model and the images belong together.
        seed: The seed for dividing the images, and for every other random choice.
        exact: Judge on the model itself, not on a faster copy.
        verbose: Print the guard's summary to standard error.
        **options: The model's `InputOptions`, such as `mean` and `std`; the sentinel's
            `SentinelOptions`; and the detector's own options, such as `layer`.

    Returns:
        The fitted guard.

    Raises:
        ValueError: An option is wrong, the model cannot be run on the images or seems to be fed
            wrongly, the backbone cannot be had, or there are too few images for the alarm rate.
    """
    about_model, about_sentinel, about_detector = sorted_options(
        options, DETECTORS, detector, InputOptions.__annotations__, SentinelOptions.__annotations__
    )
    if not _listed(sentinel) and (about_sentinel or smoothing):
        raise ValueError(f"{[*about_sentinel, 'smoothing'][0]} goes with a sentinel; give one")
    rate, unfitted = parse_rate(alarm_rate), DETECTORS.make(detector, **about_detector)
    classifier, source = wrap(model, clean_images, seed=checked_seed(seed), **about_model)
    unprefixed = {name.removeprefix("sentinel_"): value for name, value in about_sentinel.items()}
    classifier, known = named(classifier, source, class_names, labels)
    allowed = harmless_classes(harmless, classifier.classes)
    request = Request(
        classifier, source, detector, backbone, _listed(sentinel), smoothing, unprefixed, allowed
    )
    sentinels = [built for kind in SENTINELS.values() for built in kind.build(request)]
    scorer, images = Scorer(classifier, unfitted, sentinels, allowed), classifier.images(source)
    guard = Guard(fit_guard(scorer, images, detector, rate, known, exact=exact))
    if verbose:
        print(guard.summary(), file=sys.stderr)
    return guard


def load(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    weights: PathLike | None = None,
    sentinel: ModelLike | Sequence[ModelLike | None] | None = None,
    sentinel_weights: PathLike | Sequence[PathLike | None] | None = None,
    backbone: ModelLike | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    exact: bool = False,
) -> Guard:
    """Open a guard file.

    Args:
        path: The file that `Guard.save` or `meetsafe fit` wrote.
        model: The guard's model. It may be left out unless it was a module, a Python file, a
            `.pt2` archive or TorchScript.
        weights: A file of weights to load into a model that is given by name.
        sentinel: The guard's sentinel, or its sentinels in order. The same rule holds for them.
        sentinel_weights: A file of weights for each of them.
        backbone: A local copy of the guard's backbone, if the one that it names cannot be had.
        device: Where to put a model that is given by name. By default it is a GPU if there is one.
        batch_size: The number of images in a pass. By default their size decides.
        exact: Judge on the model itself, not on a faster copy.

    Returns:
        The guard, which scores as it did when it was saved.

    Raises:
        ValueError: The file is damaged or of a newer format, or a network is missing or is not the
            one that the guard was fitted with.
    """
    pairs = zip_longest(_listed(sentinel), _listed(sentinel_weights))
    sentinels = {
        "sentinel": [Given(*pair, batch_size=batch_size) for pair in pairs],
        "backbone": [Given(backbone)],
    }
    return Guard(
        read_guard(path, Given(model, weights, device, batch_size), sentinels, exact=exact)
    )


@plain_mode()
def export(guard: Guard, path: PathLike, images: Any = None) -> None:
    """Write the model and its guard as one ONNX graph, after checking it in ONNX Runtime.

    Args:
        guard: What `fit` or `load` returned.
        path: The file to write. Its name must end in `.onnx`.
        images: Images on which the graph must agree with the guard, besides some made-up ones.

    Raises:
        ValueError: The `onnx` extra is missing, the path holds something other than an earlier
            export, the guard draws random numbers, or the graph does not agree with the guard.
    """
    with needing_extra("onnx"):
        from meetsafe.guard.export import write_onnx

    classifier = (judge := judge_of(guard)).scorer.classifier
    source = None if images is None else single_source(images, classifier.geometry.channels)
    write_onnx(judge, Path(path), classifier.images(source).tracked("Checking") if source else ())


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
