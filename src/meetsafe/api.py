"""What `meetsafe` exports."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.base import AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.attacks.registry import ATTACKS
from meetsafe.classifier import Classifier, InputOptions, plain_mode, wrap
from meetsafe.data.labels import class_indices, find_labels
from meetsafe.data.sources import Source, single_source
from meetsafe.detectors.registry import DETECTORS
from meetsafe.feedback import warn
from meetsafe.guard.core import Guard
from meetsafe.guard.file import read_guard
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.split import parse_rate
from meetsafe.guard.verdict import Verdict
from meetsafe.models.names import ModelLike
from meetsafe.storage import PathLike

__all__ = ["AttackResult", "Guard", "Verdict", "attack", "fit", "load"]


def _divided(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options about the model and its input, and the rest."""
    about_input = {k: v for k, v in options.items() if k in InputOptions.__annotations__}
    return about_input, {k: v for k, v in options.items() if k not in about_input}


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
    labels: Any = None,
    seed: int = 0,
    verbose: bool = True,
    **options: Any,
) -> Guard:
    """Build a guard from clean images that the model never trained on.

    Args:
        model: An `nn.Module` that takes floats in [0, 1] shaped (N, C, H, W), or a model name.
        clean_images: A tensor, an array, PIL images, paths, a folder, a Dataset or a DataLoader.
        alarm_rate: The share of clean images that may be flagged: 0.05 or "5%".
        detector: A detector's name.
        labels: Optional. They only check that the model and the images belong together.
        seed: Decides the split and every other draw.
        verbose: Print the guard's summary to standard error.
        **options: `mean` and `std` for a module that expects normalised input; `size` if the
            images do not show the model's; `weights` and `device` for a model name;
            `batch_size`; and the detector's own options, such as `layer`.
    """
    about_input, about_detector = _divided(options)
    rate, unfitted = parse_rate(alarm_rate), DETECTORS.make(detector, **about_detector)
    classifier, source = wrap(model, clean_images, seed=_checked_seed(seed), **about_input)
    known = find_labels(source, labels, classifier.classes)
    guard = fit_guard(classifier, classifier.images(source), known, unfitted, detector, rate)
    if verbose:
        print(guard.summary(), file=sys.stderr)
    return guard


@plain_mode()
def load(
    path: PathLike,
    model: ModelLike | None = None,
    *,
    weights: PathLike | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
) -> Guard:
    """Open a guard file. `model` may be left out if the guard was fitted on a hub's name."""
    return Guard(read_guard(path, model, weights, device, batch_size))


def _labels_or_predictions(classifier: Classifier, source: Source, given: Any) -> Tensor:
    if (labels := find_labels(source, given, classifier.classes)) is not None:
        return labels.indices
    warn("no labels were found, so the model's own predictions stand in for them")
    return classifier.predict(classifier.images(source))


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
        **options: The attack's own, such as `steps`, and for a model those of `fit`.
    """
    about_input, about_attack = _divided(options)
    search = ATTACKS.make(method, **about_attack)
    budget = Budget.parse(norm or search.norms[0], eps, quantised=quantise)
    if budget.norm not in search.norms:
        raise ValueError(f"{method} works in {' or '.join(search.norms)}, not {budget.norm}")
    if not budget.bounded and not search.least_norm:
        raise ValueError(f"{method} needs a budget: give eps, such as 8/255 (linf) or 0.5 (l2)")
    objective: Objective
    if isinstance(model, Guard):
        if about_input:
            raise ValueError(f"a guard has its own {', '.join(about_input)}; leave that out")
        objective, source = model, single_source(images, model.classifier.geometry.channels)
    else:
        bare, source = wrap(model, images, seed=_checked_seed(seed), **about_input)
        objective = Unguarded(bare)
    classifier = objective.classifier
    truth, targets = _labels_or_predictions(classifier, source, labels), None
    if target is not None:
        each = [target] * len(source) if np.ndim(target) == 0 else target
        targets = class_indices(each, len(source), classifier.classes, "target")
    result = search.run(
        objective, classifier.images(source), truth, targets, budget, _checked_seed(seed)
    )
    return result.to(images.device) if isinstance(images, Tensor) else result
