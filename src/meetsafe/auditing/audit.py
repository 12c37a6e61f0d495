"""The audit: attacking a guard on images that it has not seen."""

from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.field.transfer import loaded_source
from meetsafe.auditing.certification import certified, certifier_for
from meetsafe.auditing.findings import Findings, GuardFacts
from meetsafe.auditing.masking import checks
from meetsafe.auditing.outcomes import PICTURED, TrialRunner, dead_gradients
from meetsafe.auditing.report.snapshot import Report
from meetsafe.auditing.runs import Run
from meetsafe.auditing.sentinel_alone import sentinel_alone
from meetsafe.auditing.trials import EFFORTS, plan_trials
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.guard.split import unseen_by
from meetsafe.models.classifier import Execution
from meetsafe.models.names import ModelLike
from meetsafe.support.feedback import short_list, warn
from meetsafe.support.registry import check_choice
from meetsafe.support.storage import PathLike, tensor_digest
from meetsafe.team import Team

MAX_CLEAN_IMAGES = 5000


@dataclass(frozen=True)
class Settings:
    """The options of `meetsafe.audit`, which describes each."""

    budget: Budget
    effort: str
    count: int | None
    seed: int
    exact: bool
    certify: bool = False
    transfer_from: ModelLike | None = None

    def __post_init__(self) -> None:
        check_choice("effort", self.effort, EFFORTS)
        if self.count is not None and (not isinstance(self.count, int) or self.count < 1):
            raise ValueError(f"count must be a whole number of at least 1, not {self.count!r}")
        if not self.budget.bounded or self.budget.eps * 255 < 0.99:
            raise ValueError("an audit needs an eps of at least one grey level, such as 8/255")


def _unseen(judge: Judge, images: ImageSet, seed: int) -> UniqueImages:
    """Return the distinct images that no network trained on, in a seeded order."""
    distinct, calibration = UniqueImages.of(images, seed), judge.scorer.calibration
    seen = torch.isin(distinct.hashes, torch.cat([calibration.learned, calibration.held_out]))
    if seen.any():
        names = short_list(map(images.name, sorted(distinct.images.rows[seen.numpy()])))
        raise ValueError(
            f"the guard was fitted on {int(seen.sum()):,} of these images ({names}), which would "
            "flatter it; audit on images that it has not seen"
        )
    if len(distinct := unseen_by(distinct, judge.scorer.classifiers)) == 0:
        raise ValueError("no image is left that can be read and that the model never trained on")
    return distinct


def _identity(
    judge: Judge, attacked: UniqueImages, labels: Tensor, settings: Settings
) -> dict[str, object]:
    """Return the settings that affect every cell of one audit."""
    scorer = judge.scorer
    tensors = [*scorer.state_dict().values(), attacked.hashes, labels[attacked.images.rows]]
    return {
        "model": [*judge.fingerprints, scorer.classifier.seed],
        "input": [
            [each.model.mean, each.model.std, each.model.takes] for each in scorer.classifiers
        ],
        "guard": [scorer.detector.describe(), *(each.describe() for each in scorer.sentinels)],
        "threshold": scorer.calibration.threshold,
        "tensors": [tensor_digest(tensor).hex() for tensor in tensors],
        "search": [settings.exact, attacked.images.batch_size],
    }


def run_audit(
    judge: Judge,
    images: ImageSet,
    labels: Tensor,
    *,
    labelled: bool,
    settings: Settings,
    work_dir: PathLike | None,
    team: Team,
) -> Report:
    """Run an audit.

    Args:
        judge: The guard.
        images: The clean images.
        labels: A class for each row of the images' source.
        labelled: Whether those are true labels, and not the model's predictions.
        settings: The user's options.
        work_dir: Where to store finished parts, if anywhere.
        team: The processes that share the work.
    """
    guarded, effort, geometry = Guarded(judge), EFFORTS[settings.effort], images.geometry
    execution = Execution.for_search(guarded.layers, exact=settings.exact)
    certifier = certifier_for(judge.scorer, settings.budget) if settings.certify else None
    source = None
    if settings.transfer_from is not None:
        source = loaded_source(settings.transfer_from, guarded.classifier).model
    count = settings.count or effort.count_for(geometry)
    sample = _unseen(judge, images, settings.seed)[: max(MAX_CLEAN_IMAGES, 2 * count)]
    clean = judge.verdicts(sample.images)
    correct = clean.label == labels[sample.images.rows]
    is_attacked = (correct & (correct.cumsum(0) <= count)).numpy()
    attacked = sample[is_attacked]
    if len(attacked) == 0:
        raise ValueError("the model classifies none of the images correctly; check the labels")

    run = Run(work_dir, _identity(judge, attacked, labels, settings), settings.seed, team)
    planned = plan_trials(settings.budget, geometry, effort, source, keyed=guarded.keyed)
    outcomes = TrialRunner(judge, run, execution, labels).outcomes(planned, attacked.images)
    checked = checks(outcomes, dead_gradients(guarded.classifier, attacked.images, labels))
    if failed := [check["detail"] for check in checked if not check["passed"]]:
        warn(f"gradients may be masked, so robustness may be overstated: {'; '.join(failed)}")
    others = sample.images[~is_attacked]
    alone = sentinel_alone(
        judge.scorer,
        effort.adaptive,
        settings.budget,
        execution,
        attacked.images,
        others,
        labels,
        run,
    )
    pictured = attacked.images[:PICTURED]
    findings = Findings(
        guard=GuardFacts.of(judge, keyed=guarded.keyed),
        budget=settings.budget,
        effort=settings.effort,
        seed=settings.seed,
        labelled=labelled,
        clean=clean,
        correct=correct,
        outcomes=outcomes,
        checks=checked,
        sentinel_alone=alone,
        certified=certified(certifier, attacked.images, labels, run) if certifier else None,
        originals=torch.cat(list(pictured)).cpu(),
        names=[pictured.name(row) for row in pictured.rows],
        labels=labels[pictured.rows],
    )
    run.finish()
    return Report(findings, run)
