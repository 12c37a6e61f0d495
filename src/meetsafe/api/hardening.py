"""Training a robust sentinel."""

from pathlib import Path
from time import monotonic
from typing import Any, Unpack

from meetsafe.api.options import checked_seed
from meetsafe.attacks.budget import Budget
from meetsafe.data.images import height_and_width
from meetsafe.models.checkpoints import KIND
from meetsafe.models.classifier import InputOptions, plain_mode, wrap
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.hardening.job import Hardening, parse_duration, sentinel_geometry
from meetsafe.sentinels.hardening.run import Hardened, run_hardening
from meetsafe.support.storage import PathLike, check_replaceable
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
    smoothing: float = 0.0,
    epochs: int = 200,
    width: float | None = None,
    sentinel_size: int | tuple[int, int] | None = None,
    seed: int = 0,
    team: Team = ALONE,
    **options: Unpack[InputOptions],
) -> Hardened:
    """Train a sentinel for `fit`: a small robust network that learns the model's answers.

    Args:
        model: A model, as for `fit`.
        images: As many as you have, with or without labels. The model's training images will do.
        path: The checkpoint to write. The same call resumes it after an interruption.
        norm: "linf" or "l2".
        eps: The budget to withstand, in [0, 1] pixel units, such as 0.5 or "8/255".
        time: How long it may take in all, in seconds or as text such as "20m" or "1h30m".
        smoothing: The deviation of noise to train under, for a guard that `audit` can certify.
        epochs: Stop after this many passes over the images, even if there is time left.
        width: A factor on the network's channels. By default the time decides it.
        sentinel_size: The sentinel's input. By default it is the model's, shrunk to at most 64x64.
        seed: The seed for every random choice.
        team: Processes that share the work, from `meetsafe.team.launched`.
        **options: The model's `InputOptions`, such as `mean` and `std`.

    Returns:
        The sentinel's path and its test results. Give it to `fit` as `sentinel`.

    Raises:
        ValueError: An option is wrong, there are too few images, or the path holds something other
            than a checkpoint of this same job.
    """
    began, budget = monotonic(), Budget.parse(norm, eps)
    job = Hardening(budget, parse_duration(time), epochs, width, smoothing, checked_seed(seed))
    check_replaceable(path, KIND)
    teacher, source = wrap(model, images, seed=job.seed, **options)
    size = None if sentinel_size is None else height_and_width(sentinel_size)
    geometry = sentinel_geometry(teacher.geometry, size)
    return run_hardening(teacher, teacher.images(source), geometry, job, Path(path), team, began)
