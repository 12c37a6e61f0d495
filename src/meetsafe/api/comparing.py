"""Comparing detectors."""

from collections.abc import Sequence
from typing import Any, Unpack

from meetsafe.api.attacking import labels_or_predictions
from meetsafe.api.options import checked_seed
from meetsafe.attacks.budget import Budget
from meetsafe.auditing.runs import Run
from meetsafe.auditing.trials import EFFORTS
from meetsafe.comparing.compare import data_from, run_comparison
from meetsafe.comparing.contest import Contest
from meetsafe.comparing.entrants import DetectorChoice, entrants_from
from meetsafe.comparing.result import Comparison
from meetsafe.data.sources import single_source
from meetsafe.detection.base import MIN_IMAGES
from meetsafe.guard.split import parse_rate
from meetsafe.models.classifier import InputOptions, plain_mode, wrap
from meetsafe.models.classifier.naming import ClassList, harmless_classes, named
from meetsafe.models.names import ModelLike
from meetsafe.support.registry import check_choice
from meetsafe.support.storage import PathLike
from meetsafe.team import ALONE, Team


@plain_mode()
def compare(
    model: ModelLike,
    clean_images: Any,
    test_images: Any,
    labels: Any = None,
    *,
    detectors: Sequence[DetectorChoice] | None = None,
    norm: str = "linf",
    eps: float | str,
    alarm_rate: float | str = 0.05,
    effort: str = "default",
    count: int | None = None,
    backbone: ModelLike | None = "auto",
    class_names: Sequence[str] | None = None,
    harmless: ClassList | None = None,
    seed: int = 0,
    exact: bool = False,
    work_dir: PathLike | None = None,
    team: Team = ALONE,
    **options: Unpack[InputOptions],
) -> Comparison:
    """Fit several detectors to one model, attack them all alike, and rank them.

    A detector that fails gives a `MeetSafeWarning`, and the others go on.

    Args:
        model: A model as for `fit`.
        clean_images: The images that every detector is fitted on, as for `fit`.
        test_images: Other clean images, on which the detectors are tested and attacked.
        labels: The true classes of the test images, as for `attack`.
        detectors: The detectors' names. One with options is a pair, such as
            `("meetsafe", {"components": 16})`. By default all are compared, with those of plugins.
        norm: "linf" or "l2".
        eps: The budget in [0, 1] pixel units, such as 0.5 or "8/255".
        alarm_rate: The share of clean images that each detector may flag, as 0.05 or "5%".
        effort: "quick", "default" or "thorough", as for `audit`.
        count: How many correctly classified images to attack. By default the effort decides.
        backbone: As for `fit`. Only the `default` detector gets one.
        class_names: As for `fit`.
        harmless: As for `fit`. Attacks then aim at these classes, from images of the others.
        seed: The seed for choosing images, and for every other random choice.
        exact: Judge and search on the model itself, not on a faster copy.
        work_dir: A folder for finished parts. A later call reuses those that still apply.
        team: Processes that share the work, from `meetsafe.team.launched`.
        **options: The model's `InputOptions`, such as `mean` and `std`.

    Returns:
        The ranked table. It shows itself in a notebook, and can be saved as HTML, JSON or CSV.

    Raises:
        ValueError: An option is wrong, there are too few images, the model classifies no test
            image correctly, or every detector fails.
    """
    entrants, rate = entrants_from(detectors), parse_rate(alarm_rate)
    budget, seed = Budget.parse(norm, eps), checked_seed(seed)
    check_choice("effort", effort, EFFORTS)
    if count is not None and (not isinstance(count, int) or count < 1):
        raise ValueError(f"count must be a whole number of at least 1, not {count!r}")
    if not budget.bounded or budget.eps * 255 < 0.99:
        raise ValueError("a comparison needs an eps of at least one grey level, such as 8/255")
    run = Run(work_dir, {"job": "compare"}, seed, team)
    classifier, clean = wrap(model, clean_images, seed=seed, **options)
    test = single_source(test_images, classifier.geometry.channels)
    classifier = named(classifier, test, class_names, labels)[0]
    allowed = harmless_classes(harmless, classifier.classes)
    truth, labelled = labels_or_predictions(classifier, test, labels)
    count = count or EFFORTS[effort].count_for(classifier.geometry)
    data = data_from(classifier, clean, test, truth, count)
    # This refuses too few images now, and not after the attacks.
    data.fitting.split(rate, MIN_IMAGES, MIN_IMAGES)
    contest = Contest(
        run, classifier, data, entrants, rate, harmless=allowed, backbone=backbone, exact=exact
    )
    return Comparison(run_comparison(contest, budget, effort, count) | {"labelled": labelled}, run)
