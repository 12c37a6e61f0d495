"""Auditing a guard."""

import os
from collections.abc import Mapping
from typing import Any

from meetsafe.api.attacking import labels_or_predictions
from meetsafe.api.options import checked_seed
from meetsafe.attacks.budget import Budget
from meetsafe.auditing.audit import Settings, run_audit
from meetsafe.auditing.report.snapshot import Report
from meetsafe.auditing.stopping import Clock
from meetsafe.data.sources import single_source
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.split import parse_share
from meetsafe.models.classifier import plain_mode
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.hardening.job import parse_duration
from meetsafe.support.feedback import warn
from meetsafe.support.storage import PathLike
from meetsafe.team import ALONE, Team


@plain_mode()
def audit(
    guard: Guard,
    images: Any,
    labels: Any = None,
    *,
    norm: str = "linf",
    eps: float | str,
    effort: str | float = "default",
    count: int | None = None,
    time: float | str | None = None,
    max_evasion: float | str | None = None,
    certify: bool = False,
    transfer_from: ModelLike | None = None,
    seed: int = 0,
    exact: bool = False,
    work_dir: PathLike | None = None,
    loaded_from: Mapping[str, Any] | None = None,
    team: Team = ALONE,
) -> Report:
    """Attack a guard with and without knowledge of it, and report what gets through.

    Args:
        guard: What `fit` or `load` returned.
        images: Clean images that the guard was not fitted on.
        labels: The true classes, as for `attack`.
        norm: "linf" or "l2".
        eps: The budget in [0, 1] pixel units, such as 0.5 or "8/255".
        effort: "quick", "default" or "thorough". A number multiplies the steps of "default".
        count: How many correctly classified images to attack. By default the effort decides.
        time: Stop after about this long, in seconds or as text such as "10m". The audit then
            attacks fewer images, and each of them fully.
        max_evasion: A limit on evasion, as 0.2 or "20%". The audit stops once its interval is
            wholly on one side of it, and `Report.passed` says whether it is below.
        certify: Also prove an upper bound on evasion. This needs l2 and a smoothed sentinel.
        transfer_from: Another model, on which to make a transferred attack. It is a model name, or
            a module that takes pixels in [0, 1]. Without it, that attack is not run.
        seed: The seed for choosing images, and for random starts.
        exact: Search on the model itself, not on a faster copy.
        work_dir: A folder for finished parts, from which the same call resumes after an
            interruption. They are removed when the report is saved.
        loaded_from: The guard's file under the key "guard", and any other names that `load` was
            given, such as "model". The report shows them, and uses them in its commands.
        team: Processes that share the work, from `meetsafe.team.launched`.

    Returns:
        The report. It does not change if the guard is recalibrated later.

    Raises:
        ValueError: An option is wrong, the guard was fitted on some of these images, the model
            classifies none of them correctly, or `transfer_from` cannot classify them.
    """
    budget, seed = Budget.parse(norm, eps), checked_seed(seed)
    clock = Clock() if time is None else Clock(parse_duration(time))
    limit = None if max_evasion is None else parse_share(max_evasion, "max_evasion (--max-evasion)")
    inputs = _names({**(loaded_from or {}), "images": images})
    settings = Settings(
        budget, effort, count, seed, exact, certify, transfer_from, limit, clock, inputs
    )
    classifier = (judge := judge_of(guard)).scorer.classifier
    if reason := classifier.model.no_gradients:
        warn(f"{reason}; with no gradients, the audit rests on Square and transfer")
    source = single_source(images, classifier.geometry.channels)
    truth, labelled = labels_or_predictions(classifier, source, labels)
    return run_audit(
        judge,
        classifier.images(source),
        truth,
        labelled=labelled,
        settings=settings,
        work_dir=work_dir,
        team=team,
    )


def _names(given: Mapping[str, Any]) -> dict[str, list[str]]:
    """Keep the values that are names or paths, or tuples of them, each as a list of text."""
    listed = {key: each if isinstance(each, tuple) else (each,) for key, each in given.items()}
    return {
        key: [os.fspath(each) for each in values]
        for key, values in listed.items()
        if values and all(isinstance(each, str | os.PathLike) for each in values)
    }
