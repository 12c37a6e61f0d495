"""From a model and its images to a sentinel's checkpoint."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from meetsafe.attacks.budget import Budget
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import Classifier, Execution
from meetsafe.ops.rates import Rate, describe, rate
from meetsafe.ops.resampling import resampled
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.hardening.soft_labels import gives_labels, is_mirror_invariant, soft_labels
from meetsafe.sentinels.hardening.trainer import (
    ARCHITECTURE,
    SentinelTrainer,
    affordable_width,
    labels_and_seconds_left,
)
from meetsafe.support.randomness import seeded
from meetsafe.team import Team
from meetsafe.training import identity
from meetsafe.training.batches import Batches
from meetsafe.training.examples import Examples
from meetsafe.training.loop import run_training
from meetsafe.training.start import first_checkpoint, untrained

BATCH_SIZE, SHIFT = 128, 2
FEWEST_IMAGES = 50
HELD_OUT_SHARE, MOST_HELD_OUT, MOST_TESTED = 0.2, 1000, 300
# Shares of the time: the most that labelling may take, and what is kept for the closing test.
LABELLING, TESTING = 0.25, 0.02


@dataclass(frozen=True)
class Hardened:
    """A finished sentinel. It can be used as a path, as in `fit(..., sentinel=hardened)`.

    Attributes:
        path: Its checkpoint.
        budget: The attack budget that it was trained for.
        spared: How many images were held out of training. `fit` may use those.
        clean: How often it gives the model's answer on held-out images.
        attacked: How often it still does so under a 10-step attack within the budget.
    """

    path: Path
    budget: Budget
    spared: int
    clean: Rate
    attacked: Rate

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return (
            f"The sentinel gives the model's answer on {describe(self.clean)} of unseen images, "
            f"and under a short attack at {self.budget} on {describe(self.attacked)}.\n"
            f"{self.spared:,} images were kept out of training, so `fit` may use them."
        )


def run_hardening(
    teacher: Classifier,
    images: ImageSet,
    geometry: Geometry,
    job: Hardening,
    path: Path,
    team: Team,
    began: float,
) -> Hardened:
    """Train a sentinel of this geometry, or resume it. The job's time runs from `began`.

    Raises:
        ValueError: If there are too few images, or `path` holds anything but this job's checkpoint.
    """
    distinct = UniqueImages.of(images, job.seed)
    if len(distinct) < FEWEST_IMAGES:
        raise ValueError(
            f"hardening needs at least {FEWEST_IMAGES} distinct images, and thousands to do well; "
            f"there are {len(distinct)}"
        )
    facts = identity.job_identity(
        distinct.hashes, geometry, teacher.classes, teacher, hardening=asdict(job)
    )
    start = identity.resumed(path, facts, team)
    held_out = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * len(distinct)))
    device = teacher.module_device
    quick = teacher.run_with(Execution.for_search(exact=teacher.description.is_random))
    shrunk, training = _at_size(job, teacher.geometry, geometry), distinct.images[held_out:]
    if start is None or start.step < start.steps:
        if start is None:
            labels = soft_labels(quick, training, began + LABELLING * job.seconds, team)
            seconds_left = (1 - TESTING) * job.seconds
        else:
            labels, seconds_left = labels_and_seconds_left(start)
            if not (identity.records_model(start) or gives_labels(quick, training, labels)):
                raise identity.other_job(path, "the model's outputs")
        training, deadline = training[: len(labels)], began + seconds_left
        examples = Examples.stored(training, labels, geometry, teacher.classes)
        flip = team.gather(is_mirror_invariant(quick, training, labels))[0]
        batches = Batches(examples, BATCH_SIZE, flip, SHIFT, job.seed)
        if start is None:
            width = job.width or affordable_width(batches, shrunk, deadline, device, team)
            model = untrained(examples, ARCHITECTURE, width, job.seed)
            if geometry != teacher.geometry:
                # Hashes at the sentinel's own size let a guard on any other model know them too.
                at_own_size = UniqueImages.of(replace(training, geometry=geometry), job.seed)
                model = replace(model, trained_on=at_own_size.hashes)
            start, network = first_checkpoint(model, examples, facts, steps=1), model.module
        else:
            start, network = replace(start, job=facts), start.network()
        trainer = SentinelTrainer(network.to(device), examples, shrunk, deadline, team)
        run_training(trainer, start, batches, path, team, job.epochs * batches.per_epoch, deadline)
    elif not identity.records_model(start):
        identity.warn_unverified(path, "mean, std and code")
    clean, attacked = _tested(path, quick, distinct.images[: min(held_out, MOST_TESTED)], shrunk)
    return Hardened(path, job.budget, held_out, clean, attacked)


def _at_size(job: Hardening, full: Geometry, own: Geometry) -> Hardening:
    """Scale the job to the sentinel's size, since shrinking also shrinks l2 lengths and noise."""
    scale = min(1.0, (own.height * own.width / (full.height * full.width)) ** 0.5)
    eps = job.budget.eps * (scale if job.budget.norm == "l2" else 1)
    return replace(job, budget=replace(job.budget, eps=eps), smoothing=scale * job.smoothing)


def _tested(path: Path, teacher: Classifier, images: ImageSet, job: Hardening) -> tuple[Rate, Rate]:
    """Return how often the saved sentinel agrees with the teacher, without and with an attack."""
    checkpoint, device = Checkpoint.load(path), teacher.module_device
    network = checkpoint.network().to(device).eval()
    adversary, clean, attacked = Adversary(job.budget, job.smoothing).strongest, [], []
    with seeded(teacher.seed, device):
        for batch in images.tracked("Testing"):
            labels = teacher(batch).argmax(1).to(device)
            small = resampled(batch, checkpoint.geometry.shape).to(device)
            clean.append(replace(adversary, steps=0).fails_on(network, small, labels))
            attacked.append(clean[-1] & adversary.fails_on(network, small, labels))
    return rate(torch.cat(clean)), rate(torch.cat(attacked))
