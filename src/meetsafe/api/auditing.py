"""Auditing a guard."""

from typing import Any

from meetsafe.api.attacking import labels_or_predictions
from meetsafe.api.options import checked_seed
from meetsafe.attacks.budget import Budget
from meetsafe.auditing.audit import Settings, run_audit
from meetsafe.auditing.report.snapshot import Report
from meetsafe.data.sources import single_source
from meetsafe.guard.core import Guard, judge_of
from meetsafe.models.classifier import plain_mode
from meetsafe.models.names import ModelLike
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
    effort: str = "default",
    count: int | None = None,
    certify: bool = False,
    transfer_from: ModelLike | None = None,
    seed: int = 0,
    exact: bool = False,
    work_dir: PathLike | None = None,
    team: Team = ALONE,
) -> Report:
    """Attack a guard with and without knowledge of it, and report what gets through.

    Args:
        guard: What `fit` or `load` returned.
        images: Clean images that the guard was not fitted on.
        labels: The true classes, as for `attack`.
        norm: "linf" or "l2".
        eps: The budget in [0, 1] pixel units, such as 0.5 or "8/255".
        effort: "quick", "default" or "thorough".
        count: How many correctly classified images to attack. By default the effort decides.
        certify: Also prove an upper bound on evasion. This needs l2 and a smoothed sentinel.
        transfer_from: Another model, on which to make a transferred attack. It is a model name, or
            a module that takes pixels in [0, 1]. Without it, that attack is not run.
        seed: The seed for choosing images, and for random starts.
        exact: Search on the model itself, not on a faster copy.
        work_dir: A folder for finished parts, from which the same call resumes after an
            interruption. They are removed when the report is saved.
        team: Processes that share the work, from `meetsafe.team.launched`.

    Returns:
        The report. It does not change if the guard is recalibrated later.

    Raises:
        ValueError: An option is wrong, the guard was fitted on some of these images, the model
            classifies none of them correctly, or `transfer_from` cannot classify them.
    """
    budget, seed = Budget.parse(norm, eps), checked_seed(seed)
    settings = Settings(budget, effort, count, seed, exact, certify, transfer_from)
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
