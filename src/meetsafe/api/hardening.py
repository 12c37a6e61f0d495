"""Training a robust sentinel."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any, Unpack

from meetsafe.api.options import checked_seed
from meetsafe.attacks.budget import Budget
from meetsafe.data.images import height_and_width
from meetsafe.models.backbones import AUTO
from meetsafe.models.checkpoints import KIND, Checkpoint
from meetsafe.models.classifier import InputOptions, plain_mode, wrap
from meetsafe.models.classifier.naming import ClassList, harmless_classes, named
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.hardening.hardened import Hardened
from meetsafe.sentinels.hardening.job import Hardening, parse_duration, suits_backbone
from meetsafe.sentinels.hardening.run import run_hardening
from meetsafe.support.storage import PathLike, check_replaceable, kind_of
from meetsafe.team import ALONE, Team


@plain_mode()
def harden(
    model: ModelLike,
    images: Any,
    path: PathLike,
    *,
    norm: str = "linf",
    eps: float | str,
    time: float | str = "30m",
    backbone: PathLike | None = "auto",
    class_names: Sequence[str] | None = None,
    harmless: ClassList | None = None,
    smoothing: float = 0.0,
    epochs: int = 200,
    width: float | None = None,
    sentinel_size: int | tuple[int, int] | None = None,
    seed: int = 0,
    team: Team = ALONE,
    **options: Unpack[InputOptions],
) -> Hardened:
    """Train a sentinel for `fit`: a robust network that learns the model's answers.

    Args:
        model: A model, as for `fit`.
        images: As many as you have, with or without labels. The model's training images will do.
        path: The checkpoint to write. The same call resumes it after an interruption.
        norm: "linf" or "l2".
        eps: The budget to withstand, in [0, 1] pixel units, such as 0.5 or "8/255".
        time: How long it may take in all, in seconds or as text such as "20m" or "1h30m".
        backbone: The pretrained network to fine-tune: a timm name, or a folder with a timm model.
            With "auto", one is downloaded if the model takes images of at least 96 pixels, and
            for l2 jobs of 30 minutes or more on smaller colour images. With None, a small network
            is trained from random weights.
        class_names: The name of each of the model's classes, as for `fit`.
        harmless: The classes that a filter lets through, as for `fit`. The sentinel then trains
            only against attacks toward them.
        smoothing: The deviation of noise to train under, for a guard that `audit` can certify.
        epochs: Stop after this many passes over the images, even if there is time left.
        width: A factor on the channels of a network with no backbone. By default the time
            decides it.
        sentinel_size: The sentinel's input. By default the time decides it for a backbone. With
            none it is the model's, shrunk to at most 64x64.
        seed: The seed for every random choice.
        team: Processes that share the work, from `meetsafe.team.launched`.
        **options: The model's `InputOptions`, such as `mean` and `std`.

    Returns:
        Its path and test results. If it `is_useful`, give it to `fit` as `sentinel`.

    Raises:
        ValueError: An option is wrong, there are too few images, or the path holds something other
            than a checkpoint of this same job.
    """
    began, budget = monotonic(), Budget.parse(norm, eps)
    job = Hardening(budget, parse_duration(time), epochs, width, smoothing, checked_seed(seed))
    check_replaceable(path, KIND)
    teacher, source = wrap(model, images, seed=job.seed, **options)
    if class_names is not None or harmless is not None:
        teacher, _ = named(teacher, source, class_names)
    job = replace(job, size=None if sentinel_size is None else height_and_width(sentinel_size))
    if backbone == AUTO and (not suits_backbone(job, teacher.geometry) or _began_without(path)):
        backbone = None
    if not isinstance(backbone, str | os.PathLike | None):
        raise ValueError("harden takes a timm backbone, as timm:NAME or a folder, not a module")
    job = replace(
        job,
        backbone=None if backbone is None else os.fspath(backbone),
        harmless=harmless_classes(harmless, teacher.classes),
    )
    return run_hardening(teacher, teacher.images(source), job, Path(path), team, began)


def _began_without(path: PathLike) -> bool:
    """Whether the path holds a job with no backbone, which then goes on as it began."""
    job = Checkpoint.load(path).job if kind_of(path) == KIND else {}
    return bool(job) and not job.get("hardening", {}).get("backbone")
