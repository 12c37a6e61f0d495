"""What `meetsafe` exports."""

import sys
from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.base import AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.attacks.registry import ATTACKS
from meetsafe.auditing.audit import Settings, run_audit
from meetsafe.auditing.report.snapshot import Report
from meetsafe.data.images import height_and_width
from meetsafe.data.labels import class_indices, find_labels
from meetsafe.data.sources import Source, single_source
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.core import Guard
from meetsafe.guard.file import Given, read_guard
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.split import parse_rate
from meetsafe.guard.verdict import Verdict
from meetsafe.models.classifier import Classifier, InputOptions, plain_mode, wrap
from meetsafe.models.classifier.setup import wrap_sentinel
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.hardening.job import (
    Hardening,
    checked_smoothing,
    parse_duration,
    sentinel_geometry,
)
from meetsafe.sentinels.hardening.run import Hardened, run_hardening
from meetsafe.support.feedback import needing_extra, warn
from meetsafe.support.storage import PathLike
from meetsafe.team import ALONE, Team

__all__ = [
    "AttackResult",
    "Guard",
    "Report",
    "Verdict",
    "attack",
    "audit",
    "export",
    "fit",
    "harden",
    "load",
]

LABEL_SAMPLE = 200


def _divided(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options about the model and its input, and the rest."""
    about_input = {k: v for k, v in options.items() if k in InputOptions.__annotations__}
    return about_input, {k: v for k, v in options.items() if k not in about_input}


def _checked_guard(guard: Guard) -> Guard:
    if not isinstance(guard, Guard):
        raise ValueError(f"this takes a guard from fit or load, not {type(guard).__name__}")
    return guard


def _checked_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}")
    return int(seed)


@plain_mode()
def fit(
    model: ModelLike,
    clean_images: Any,
    alarm_rate: float | str = 0.05,
    *,
    detector: str = "default",
    sentinel: ModelLike | None = None,
    smoothing: float | None = None,
    labels: Any = None,
    seed: int = 0,
    exact: bool = False,
    verbose: bool = True,
    **options: Any,
) -> Guard:
    """Build a guard from clean images that the model never trained on.

    Args:
        model: An `nn.Module` that takes floats in [0, 1] shaped (N, C, H, W), or a model name.
        clean_images: A tensor, an array, PIL images, paths, a folder, a Dataset or a DataLoader.
        alarm_rate: The share of clean images that may be flagged: 0.05 or "5%".
        detector: A detector's name.
        sentinel: A robust classifier over the same classes, such as one from `harden`.
        smoothing: The deviation of noise under which the sentinel judges, so that `audit` can
            certify the guard. By default, the noise that `harden` trained it under.
        labels: Optional. They only check that the model and the images belong together.
        seed: Decides the split and every other draw.
        exact: Judge on the model itself, not on a faster copy.
        verbose: Print the guard's summary to standard error.
        **options: `mean` and `std` for a module that expects normalised input; `size` if the
            images do not show the model's; `weights` and `device` for a model name;
            `batch_size`; and the detector's own options, such as `layer`. The sentinel has
            `sentinel_mean`, `sentinel_std`, `sentinel_size` and `sentinel_weights`.
    """
    prefixed = [name for name in options if name.startswith("sentinel_")]
    about_sentinel = {name.removeprefix("sentinel_"): options.pop(name) for name in prefixed}
    if sentinel is None and (prefixed or smoothing):
        raise ValueError(f"{[*prefixed, 'smoothing'][0]} goes with a sentinel; give one")
    about_input, about_detector = _divided(options)
    rate, unfitted = parse_rate(alarm_rate), DETECTORS.make(detector, **about_detector)
    classifier, source = wrap(model, clean_images, seed=_checked_seed(seed), **about_input)
    if sentinel is not None:
        classifier.sentinel = wrap_sentinel(sentinel, classifier, **about_sentinel)
        noise = classifier.sentinel.model.smoothing if smoothing is None else smoothing
        unfitted = unfitted.with_sentinel(checked_smoothing(noise), rate)
    for member in classifier.members:
        member.exact = exact
    known = find_labels(source, labels, classifier.classes)
    guard = fit_guard(classifier, classifier.images(source), known, unfitted, detector, rate)
    if verbose:
        print(guard.summary(), file=sys.stderr)
    return guard


@plain_mode()
def harden(
    model: ModelLike,
    images: Any,
    path: PathLike,
    *,
    norm: str = "linf",
    eps: float | str,
    time: float | str = "30m",
    smoothing: float = 0.0,
    epochs: int = 200,
    width: float | None = None,
    sentinel_size: int | tuple[int, int] | None = None,
    seed: int = 0,
    team: Team = ALONE,
    **options: Unpack[InputOptions],
) -> Hardened:
    """Train a sentinel for `fit`: a small robust network that the model teaches.

    Args:
        model: As for `fit`.
        images: As many as you have, with or without labels. The model's training images will do.
        path: The checkpoint to write. The same call resumes it if interrupted.
        norm: "linf" or "l2".
        eps: The budget to withstand, in [0, 1] pixel units: 0.5 or "8/255".
        time: How long it may all take: seconds, or text such as "20m" or "1h30m".
        smoothing: The deviation of noise to train under, for a guard that `audit` can certify.
        epochs: Stop after this many, even if there is time left.
        width: Scales the network's channels; by default, the time decides.
        sentinel_size: Its input; by default the model's, shrunk to at most 64x64 pixels.
        seed: Decides every draw.
        team: Processes that share the work, from `meetsafe.team.launched`.
        **options: Those of `fit` about the model and its input.
    """
    began, budget = monotonic(), Budget.parse(norm, eps)
    job = Hardening(budget, parse_duration(time), epochs, width, smoothing, _checked_seed(seed))
    teacher, source = wrap(model, images, seed=job.seed, **options)
    size = None if sentinel_size is None else height_and_width(sentinel_size)
    geometry = sentinel_geometry(teacher.geometry, size)
    return run_hardening(teacher, teacher.images(source), geometry, job, Path(path), team, began)


@plain_mode()
def load(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    weights: PathLike | None = None,
    sentinel: ModelLike | None = None,
    sentinel_weights: PathLike | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    exact: bool = False,
) -> Guard:
    """Open a guard file. A model or sentinel that was a hub's or a checkpoint may be left out."""
    given = Given(model, weights, device, batch_size), Given(sentinel, sentinel_weights)
    guard = Guard(read_guard(path, *given))
    for member in guard.classifier.members:
        member.exact = exact
    return guard


def _labels_or_predictions(
    classifier: Classifier, source: Source, given: Any
) -> tuple[Tensor, bool]:
    """A class for each image, and whether these are real labels."""
    images = classifier.images(source)
    if (labels := find_labels(source, given, classifier.classes)) is None:
        warn("no labels were found, so the model's own predictions stand in for them")
        return classifier.predict(images), False
    if given is None:
        # Labels that were found, not given, may number the classes in another way.
        sample = images[:: -(-len(images) // LABEL_SAMPLE)]
        labels[sample.rows].check_against(classifier.predict(sample), classifier.classes)
    return labels.indices, True


@plain_mode()
def campaign(
    model: ModelLike | Guard,
    images: Any,
    labels: Any = None,
    method: str = "pgd",
    *,
    norm: str | None = None,
    eps: float | str | None = None,
    target: Any = None,
    seed: int = 0,
    quantise: bool = True,
    exact: bool = False,
    key_known: bool = False,
    **options: Any,
) -> Campaign:
    """What `attack` would do, checked and ready to run a batch at a time."""
    about_input, about_attack = _divided(options)
    search, seed = ATTACKS.make(method, **about_attack), _checked_seed(seed)
    budget = Budget.parse(norm or search.norms[0], eps, quantised=quantise)
    if not budget.bounded and search.needs_budget:
        raise ValueError(f"{method} needs a budget: give eps, such as 8/255 (linf) or 0.5 (l2)")
    if not budget.bounded and budget.norm not in search.norms:
        raise ValueError(f"{method} works in {search.norms[0]}; in {budget.norm} it needs an eps")
    objective: Objective
    if isinstance(model, Guard):
        if about_input:
            raise ValueError(f"a guard has its own {', '.join(about_input)}; leave that out")
        objective, source = model, single_source(images, model.classifier.geometry.channels)
    else:
        bare, source = wrap(model, images, seed=seed, **about_input)
        objective = Unguarded(bare)
    classifier = objective.classifier
    if search.needs_colour and classifier.geometry.channels != 3:
        raise ValueError(f"{method} measures colour, so it needs a model that takes RGB images")
    (truth, _), targets = _labels_or_predictions(classifier, source, labels), None
    if target is not None:
        each = [target] * len(source) if np.ndim(target) == 0 else target
        targets = class_indices(each, len(source), classifier.classes, "target")
    return Campaign(
        search, objective, classifier.images(source), truth, targets, budget, seed, exact, key_known
    )


@plain_mode()
def attack(
    model: ModelLike | Guard,
    images: Any,
    labels: Any = None,
    method: str = "pgd",
    *,
    norm: str | None = None,
    eps: float | str | None = None,
    target: Any = None,
    seed: int = 0,
    quantise: bool = True,
    exact: bool = False,
    key_known: bool = False,
    **options: Any,
) -> AttackResult:
    """Attack a model, or a guard: there, success also needs the image to pass unflagged.

    Args:
        model: A model as for `fit`, or a guard.
        images: As for `fit`.
        labels: The true classes. By default those that came with the images, or the predictions.
        method: An attack's name.
        norm: "linf" or "l2"; by default the attack's usual one.
        eps: The budget in [0, 1] pixel units: 0.5 or "8/255". Least-norm attacks need none.
        target: A class to reach, or one for each image.
        seed: Decides random starts.
        quantise: Keep results on the 8-bit grid, so that they survive being saved as PNG.
        exact: Search on the model itself, not on a faster copy. Success is exact either way.
        key_known: For a random model or a keyed guard: search on the very draws that judge.
        **options: The attack's own, such as `steps`, and for a model those of `fit`.
    """
    options |= {"norm": norm, "eps": eps, "target": target, "seed": seed, "quantise": quantise}
    planned = campaign(model, images, labels, method, exact=exact, key_known=key_known, **options)
    return planned.run(images.device if isinstance(images, Tensor) else "cpu")


@plain_mode()
def audit(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: float | str,
    effort: str = "default",
    count: int | None = None,
    certify: bool = False,
    seed: int = 0,
    exact: bool = False,
    work_dir: PathLike | None = None,
    team: Team = ALONE,
) -> Report:
    """Attack a guard with and without knowledge of it, and report what gets through.

    Args:
        guard: What `fit` or `load` returned.
        images: Clean images that the guard was not fitted on.
        labels: As for `attack`.
        norm: "linf" or "l2".
        eps: The budget in [0, 1] pixel units: 0.5 or "8/255".
        effort: "quick", "default" or "thorough".
        count: How many correctly classified images to attack; by default, the effort decides.
        certify: Also prove an upper bound on evasion. It needs l2 and a smoothed sentinel.
        seed: Decides which images, and random starts.
        exact: Search on the model itself, not on a faster copy.
        work_dir: A folder for finished parts, from which the same call resumes if interrupted.
            They are removed when the report is saved.
        team: Processes that share the work, from `meetsafe.team.launched`.
    """
    settings = Settings(Budget.parse(norm, eps), effort, count, _checked_seed(seed), exact, certify)
    classifier = _checked_guard(guard).classifier
    source = single_source(images, classifier.geometry.channels)
    truth, labelled = _labels_or_predictions(classifier, source, labels)
    return run_audit(
        guard,
        classifier.images(source),
        truth,
        labelled=labelled,
        settings=settings,
        work_dir=work_dir,
        team=team,
    )


@plain_mode()
def export(guard: Guard, path: PathLike, images: Any = None) -> None:
    """Write the model and its guard as one ONNX graph, once that agrees with them in ONNX Runtime.

    It is checked on made-up images, and on `images` if you give some.
    """
    with needing_extra("onnx"):
        from meetsafe.guard.export import write_onnx

    classifier = _checked_guard(guard).classifier
    source = None if images is None else single_source(images, classifier.geometry.channels)
    write_onnx(guard, Path(path), classifier.images(source).tracked("Checking") if source else ())
