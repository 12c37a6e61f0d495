"""The audit: attacking a guard on images that it has not seen."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget
from meetsafe.attacks.field.transfer import loaded_source
from meetsafe.auditing import selection
from meetsafe.auditing.cascade import PICTURED, Cascade
from meetsafe.auditing.certification import certified, certifier_for
from meetsafe.auditing.findings import Findings, GuardFacts
from meetsafe.auditing.masking import checks
from meetsafe.auditing.outcomes import TrialRunner, dead_gradients
from meetsafe.auditing.own_copy import fit_own_copy
from meetsafe.auditing.report.snapshot import Report
from meetsafe.auditing.runs import Run
from meetsafe.auditing.sentinel_alone import sentinel_alone
from meetsafe.auditing.stopping import Clock, Looks
from meetsafe.auditing.trials import Effort, Plan
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.guard.scorer import Scorer
from meetsafe.models.backbones import CONVOLUTIONAL, is_photo
from meetsafe.models.classifier import Execution
from meetsafe.models.model import Model
from meetsafe.models.names import ModelLike
from meetsafe.support.feedback import warn
from meetsafe.support.storage import PathLike, tensor_digest
from meetsafe.team import Team


@dataclass(frozen=True)
class Settings:
    """The options of `meetsafe.audit`, which describes each. `clock` holds its `time`."""

    budget: Budget
    effort: str | float
    count: int | None
    seed: int
    exact: bool
    certify: bool = False
    transfer_from: ModelLike | None = None
    max_evasion: float | None = None
    clock: Clock = field(default_factory=Clock)
    inputs: Mapping[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        Effort.of(self.effort)
        if self.count is not None and (not isinstance(self.count, int) or self.count < 1):
            raise ValueError(f"count must be a whole number of at least 1, not {self.count!r}")
        if not self.budget.bounded or self.budget.eps * 255 < 0.99:
            raise ValueError("an audit needs an eps of at least one grey level, such as 8/255")


def _identity(
    judge: Judge, distinct: UniqueImages, labels: Tensor, settings: Settings
) -> dict[str, object]:
    """Return the settings that affect every cell of one audit. A cell names its own rows."""
    scorer, rows = judge.scorer, distinct.images.rows
    tensors = [*scorer.state_dict().values(), distinct.hashes, torch.tensor(rows), labels[rows]]
    return {
        "model": [*judge.fingerprints, scorer.classifier.seed],
        "input": [
            [each.model.mean, each.model.std, each.model.takes] for each in scorer.classifiers
        ],
        "guard": [scorer.detector.describe(), *(each.describe() for each in scorer.sentinels)],
        "threshold": [scorer.calibration.threshold, scorer.harmless],
        "tensors": [tensor_digest(tensor).hex() for tensor in tensors],
        "search": [settings.exact, distinct.images.batch_size, settings.effort],
        "budget": repr(settings.budget),
    }


def _own_copy(judge: Judge, images: ImageSet, exact: bool) -> Judge | None:
    if len(images) == 0:
        return None
    try:
        return fit_own_copy(judge, images, exact=exact)
    except ValueError as error:
        warn(f"the attacker with a guard of their own is left out, since its fit failed: {error}")
        return None


def _transfer_source(scorer: Scorer, given: ModelLike | None) -> Model | None:
    """Return the model to transfer from. Without gradients, a public one stands in on photos."""
    victim = scorer.classifier
    # A public model has other classes, so it cannot aim at the harmless ones.
    if given is None and not victim.has_gradients and not scorer.harmless:
        given = CONVOLUTIONAL if is_photo(victim.geometry) else None
    return None if given is None else loaded_source(given, victim).model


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
    guarded, effort, scorer = Guarded(judge), Effort.of(settings.effort), judge.scorer
    budget, clock, classifier = settings.budget, settings.clock, scorer.classifier
    execution = Execution.for_search(guarded.layers, exact=settings.exact)
    certifier = certifier_for(scorer, budget) if settings.certify else None
    source = _transfer_source(scorer, settings.transfer_from)
    distinct = selection.unseen(judge, images, settings.seed)
    run = Run(work_dir, _identity(judge, distinct, labels, settings), settings.seed, team)

    clean = selection.clean_verdicts(judge, images := distinct.images, clock, team)
    count = settings.count or effort.reach * effort.count_for(images.geometry)
    places = selection.victims(judge, images, labels, clean, count)
    victims, spare = selection.for_attacker(images, places, may_take=settings.count is None)
    own_copy, gradients = _own_copy(judge, spare, settings.exact), classifier.has_gradients
    plan = Plan(scorer, budget, effort, source, guarded.keyed, own_copy is not None, gradients)
    may_stop = settings.max_evasion is not None or bool(np.isfinite(clock.seconds))
    looks = Looks(len(victims), plan.sample, may_stop)
    runner = TrialRunner(judge, own_copy, run, execution, labels)
    attacked = Cascade(runner, victims, looks, clock, settings.max_evasion).run(plan.trials())

    victims, measured = victims[: attacked.count], images[: len(clean.label)]
    dead = dead_gradients(classifier, victims[: plan.sample], labels) if gradients else None
    checked = checks(attacked.outcomes, dead)
    if failed := [check["detail"] for check in checked if check["passed"] is False]:
        warn(f"gradients may be masked, so robustness may be overstated: {'; '.join(failed)}")
    alone, compared = None, victims[: 2 * plan.sample]
    if clock.used(team) < 1:
        others = measured[~np.isin(measured.rows, compared.rows)]
        alone = sentinel_alone(
            scorer, effort.adaptive, budget, execution, compared, others, labels, run
        )
    pictured = victims[:PICTURED]
    findings = Findings(
        guard=GuardFacts.of(judge, keyed=guarded.keyed, gradients=gradients),
        budget=budget,
        effort=settings.effort,
        seed=settings.seed,
        inputs=settings.inputs,
        available=len(images),
        limit=settings.max_evasion,
        looks=looks,
        labelled=labelled,
        clean=clean,
        clean_labels=labels[measured.rows],
        attacked=attacked,
        labels=labels[victims.rows],
        copy_images=len(spare) if own_copy else 0,
        checks=checked,
        sentinel_alone=alone,
        certified=certified(certifier, victims, labels, run) if certifier else None,
        originals=torch.cat(list(pictured)).cpu(),
        names=[pictured.name(row) for row in pictured.rows],
    )
    run.finish()
    return Report(findings.summary(), findings, run)
