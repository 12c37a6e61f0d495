"""A `harden` job from start to end: label the images, train or resume, and test the result."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from meetsafe.data.distinct import UniqueImages
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import Classifier, Execution
from meetsafe.models.classifier.setup import wrap_sentinel
from meetsafe.models.fine_tuned import FineTuned
from meetsafe.ops.margins import is_among, merged
from meetsafe.ops.rates import rate
from meetsafe.sentinels.hardening import fine_tuning, from_nothing
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.assessment import trial
from meetsafe.sentinels.hardening.from_backbone import Plan, fit_head
from meetsafe.sentinels.hardening.hardened import Hardened
from meetsafe.sentinels.hardening.job import Hardening, sentinel_geometry
from meetsafe.sentinels.hardening.soft_labels import gives_labels, is_mirror_invariant, soft_labels
from meetsafe.sentinels.hardening.trainer import Lesson, SentinelTrainer
from meetsafe.support.randomness import seeded
from meetsafe.team import Team
from meetsafe.training import identity
from meetsafe.training.batches import Batches
from meetsafe.training.examples import Examples
from meetsafe.training.loop import run_training
from meetsafe.training.start import first_checkpoint, untrained

FEWEST_IMAGES, SHIFT = 50, 2
HELD_OUT_SHARE, MOST_HELD_OUT = 0.2, 1000
# Shares of the time: the most that labelling may take, and what is kept for the closing test.
LABELLING, TESTING, MOST_TESTING_SECONDS = 0.25, 0.09, 120
# The closing test attacks one image for this many seconds of the job, within these bounds.
SECONDS_AN_ATTACK, FEWEST_ATTACKED, MOST_ATTACKED = 6, 40, 200
# Beyond this many times the sentinel's side, a larger image gives an attacker little more.
LARGEST_RATIO = 3


def run_hardening(
    teacher: Classifier, images: ImageSet, job: Hardening, path: Path, team: Team, began: float
) -> Hardened:
    """Train a sentinel, or resume it. The job's time runs from `began`.

    Raises:
        ValueError: If there are too few images, or `path` holds anything but this job's checkpoint.
    """
    distinct = UniqueImages.of(images, job.seed)
    if len(distinct) < FEWEST_IMAGES:
        raise ValueError(
            f"hardening needs at least {FEWEST_IMAGES} distinct images, and thousands to do well; "
            f"there are {len(distinct)}"
        )
    # A backbone's size depends on the machine, so it is no part of the job's identity.
    named = teacher.geometry if job.backbone else sentinel_geometry(teacher.geometry, job.size)
    facts = identity.job_identity(
        distinct.hashes, named, teacher.classes, teacher, hardening=asdict(job)
    )
    start = identity.resumed(path, facts, team)
    held_out = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * len(distinct)))
    quick = teacher.run_with(Execution.for_search(exact=teacher.description.is_random))
    training = distinct.images[held_out:]
    if start is None or start.step < start.steps:
        with seeded(job.seed, teacher.module_device):
            if start is None:
                start, network, examples, lesson = _begun(quick, training, job, facts, team, began)
            else:
                network, examples, lesson = _resumed(quick, training, job, start, path, began)
        flip = team.gather(is_mirror_invariant(quick, training, lesson.labels))[0]
        trainer = _trainer(network.to(teacher.module_device), lesson, team)
        batches = _batches(examples, job, flip)
        steps = job.epochs * batches.per_epoch
        run_training(
            trainer, replace(start, job=facts), batches, path, team, steps, lesson.deadline
        )
    elif not identity.records_model(start):
        identity.warn_unverified(path, "mean, std and code")
    with seeded(job.seed, teacher.module_device):
        return _tested(path, quick, distinct.images[:held_out], training, job)


def _begun(
    teacher: Classifier,
    images: ImageSet,
    job: Hardening,
    facts: dict[str, Any],
    team: Team,
    began: float,
) -> tuple[Checkpoint, nn.Module, Examples, Lesson]:
    """Choose and prepare the network, and label the images for it."""
    deadline = began + job.seconds - min(TESTING * job.seconds, MOST_TESTING_SECONDS)
    full, classes, device = teacher.geometry, teacher.classes.count, teacher.module_device
    lesson = Lesson(torch.empty(0), classes, Adversary(job.budget), deadline, torch.empty(0))
    plan = Plan.of(job, lesson, images, device, team) if job.backbone else None
    size = job.size if plan is None else min(plan.size, (full.height, full.width))
    geometry, images = sentinel_geometry(full, size), images[: plan and plan.most_images]
    labels = soft_labels(teacher, images, began + LABELLING * job.seconds, team)
    _check_sides(labels[:, 0, 0].long(), job.harmless)
    images, examples = images[: len(labels)], _examples(images, len(labels), geometry, teacher)
    lesson = replace(lesson, labels=labels, adversary=_adversary(job, full, geometry))
    if plan is None:
        batches = _batches(examples, job, flip=False)
        width = job.width or from_nothing.affordable_width(batches, lesson, device, team)
        model = untrained(examples, from_nothing.ARCHITECTURE, width, job.seed)
    else:
        adversary = replace(lesson.adversary, steps=plan.attack_steps(len(images)))
        lesson = replace(lesson, adversary=adversary, features=plan.features(images, team))
        model = plan.model(full.channels, classes)
        assert isinstance(model.module, FineTuned)
        fit_head(model.module, lesson)
    if geometry != full:
        # Hashes at the sentinel's own size let a guard on any other model know them too.
        at_own_size = UniqueImages.of(replace(images, geometry=geometry), job.seed)
        model = replace(model, trained_on=at_own_size.hashes)
    return first_checkpoint(model, examples, facts, steps=1), model.module, examples, lesson


def _resumed(
    teacher: Classifier,
    images: ImageSet,
    job: Hardening,
    start: Checkpoint,
    path: Path,
    began: float,
) -> tuple[nn.Module, Examples, Lesson]:
    adversary = _adversary(job, teacher.geometry, start.geometry)
    lesson = Lesson.resumed(start, teacher.classes.count, adversary, began)
    if not (identity.records_model(start) or gives_labels(teacher, images, lesson.labels)):
        raise identity.other_job(path, "the model's outputs")
    return start.network(), _examples(images, len(lesson.labels), start.geometry, teacher), lesson


def _check_sides(labels: Tensor, harmless: tuple[int, ...]) -> None:
    if harmless and (count := int(is_among(labels, harmless).sum())) in (0, len(labels)):
        raise ValueError(
            f"the model calls {'all' if count else 'none'} of the images harmless, but hardening "
            "needs both harmless images and others"
        )


def _examples(images: ImageSet, count: int, geometry: Geometry, teacher: Classifier) -> Examples:
    return Examples.stored(images[:count], torch.arange(count), geometry, teacher.classes)


def _batches(examples: Examples, job: Hardening, flip: bool) -> Batches:
    size = fine_tuning.batch_size(examples.geometry) if job.backbone else from_nothing.BATCH_SIZE
    return Batches(examples, size, flip, SHIFT, job.seed)


def _trainer(network: nn.Module, lesson: Lesson, team: Team) -> SentinelTrainer:
    if isinstance(network, FineTuned):
        return fine_tuning.BackboneTrainer(network, lesson, team)
    return from_nothing.NewNetworkTrainer(network, lesson, team)


def _adversary(job: Hardening, full: Geometry, own: Geometry) -> Adversary:
    """Return the job's attacker. On a smaller image, l2 lengths and noise shrink with it."""
    if own.height >= full.height or own.width >= full.width:
        return Adversary(job.budget, job.smoothing, harmless=job.harmless)
    scale = min(1.0, LARGEST_RATIO * own.height / full.height)
    size = round(scale * full.height), round(scale * full.width)
    budget = replace(job.budget, eps=job.budget.eps * (scale if job.budget.norm == "l2" else 1))
    return Adversary(budget, scale * job.smoothing, 1, size, job.harmless)


def _tested(
    path: Path, teacher: Classifier, unseen: ImageSet, seen: ImageSet, job: Hardening
) -> Hardened:
    sentinel = wrap_sentinel(path, teacher).run_with(Execution.for_search())
    count = min(MOST_ATTACKED, max(FEWEST_ATTACKED, round(job.seconds / SECONDS_AN_ATTACK)))
    labels, seen = teacher.predict(unseen), seen[: count // 2]
    own = trial(sentinel, unseen, labels, job, count)
    in_training = trial(sentinel, seen, teacher.predict(seen), job, len(seen))
    alone = trial(teacher, unseen, labels, replace(job, smoothing=0.0), count // 8)
    column_of = merged(torch.zeros(teacher.classes.count), job.harmless)[1]
    return Hardened(
        path,
        job.budget,
        len(unseen),
        rate(own.agrees),
        rate(own.stands),
        _in_words(sentinel),
        float(torch.bincount(column_of[labels]).max() / len(labels)),
        own.evasion(),
        alone.evasion(),
        rate(in_training.stands),
        len(own.clean),
    )


def _in_words(sentinel: Classifier) -> str:
    blueprint, geometry = sentinel.model.blueprint, sentinel.model.geometry
    assert blueprint and geometry
    height, width = blueprint.size or geometry.shape[1:]
    name = blueprint.architecture if blueprint.size else f"a new network of width {blueprint.width}"
    return f"{name} at {height}x{width}"
