"""From a model and its images to a sentinel's checkpoint."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from meetsafe.attacks.budget import Budget
from meetsafe.data.distinct import Distinct
from meetsafe.data.geometry import Geometry
from meetsafe.data.images import ImageSet
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.classifier.tuned import tuned
from meetsafe.ops.rates import Rate, describe, rate
from meetsafe.ops.resampling import resampled
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.hardening.learner import ARCHITECTURE, affordable_width
from meetsafe.sentinels.hardening.loop import Standing, train_sentinel
from meetsafe.sentinels.hardening.teaching import labels_by, survives_mirroring
from meetsafe.support.storage import tensor_digest
from meetsafe.team import Team
from meetsafe.training.batches import Batches
from meetsafe.training.examples import Examples
from meetsafe.training.start import first_checkpoint, resumed, untrained

BATCH_SIZE, SHIFT = 128, 2
FEWEST_IMAGES = 50
SPARED_SHARE, MOST_SPARED, MOST_TESTED = 0.2, 1000, 300
# Shares of the time: the most that labelling may take, and what is kept for the closing test.
LABELLING, TESTING = 0.25, 0.02


@dataclass(frozen=True)
class Hardened:
    """A finished sentinel: how often it gives the model's answer on images it did not train on.

    It opens wherever a path does, as in `fit(model, images, sentinel=hardened)`.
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
    """Train a sentinel of this geometry, or resume it. The job's time runs from `began`."""
    distinct = Distinct.of(images, job.seed)
    if len(distinct) < FEWEST_IMAGES:
        raise ValueError(
            f"hardening needs at least {FEWEST_IMAGES} distinct images, and thousands to do well; "
            f"there are {len(distinct)}"
        )
    identity = {
        "hardening": asdict(job),
        "input": [geometry.height, geometry.width],
        "data": tensor_digest(distinct.hashes).hex(),
        "base": fingerprint(teacher.module),
    }
    stored = resumed(path, identity)
    # No rank may write before all have read.
    team.gather(None)
    spared = min(MOST_SPARED, round(SPARED_SHARE * len(distinct)))
    quick = teacher if teacher.is_random else tuned(teacher, low_precision=True)
    shrunk = _at_size(job, teacher.geometry, geometry)
    if stored is None or stored.step < stored.steps:
        training = distinct.images[spared:]
        if stored is None:
            labels = labels_by(quick, training, began + LABELLING * job.seconds, team)
            standing = Standing(labels, 0.0, (1 - TESTING) * job.seconds)
        else:
            standing = Standing.of(stored)
        training, deadline = training[: len(standing.labels)], began + standing.seconds
        examples = Examples.stored(training, standing.labels, geometry, teacher.classes)
        flip = team.gather(survives_mirroring(quick, training, standing.labels))[0]
        batches = Batches(examples, BATCH_SIZE, flip, SHIFT, job.seed)
        if stored is None:
            adversary, left = (
                Adversary(shrunk.budget, shrunk.smoothing),
                deadline - time.monotonic(),
            )
            width = job.width or affordable_width(batches, adversary, left, teacher.device, team)
            model = untrained(examples, ARCHITECTURE, width, job.seed)
            if geometry != teacher.geometry:
                # So that a guard on any other model knows these images too.
                at_own_size = Distinct.of(replace(training, geometry=geometry), job.seed)
                model = replace(model, trained_on=at_own_size.hashes)
            stored = first_checkpoint(model, examples, identity, steps=1)
            stored = replace(stored, weights=model.module.state_dict())
        train_sentinel(stored, standing, deadline, shrunk, batches, teacher.device, path, team)
    clean, attacked = _tested(path, quick, distinct.images[: min(spared, MOST_TESTED)], shrunk)
    return Hardened(path, job.budget, spared, clean, attacked)


def _at_size(job: Hardening, full: Geometry, own: Geometry) -> Hardening:
    """The job as the sentinel meets it: shrinking an image shrinks l2 lengths and noise with it."""
    scale = min(1.0, (own.height * own.width / (full.height * full.width)) ** 0.5)
    eps = job.budget.eps * (scale if job.budget.norm == "l2" else 1)
    return replace(job, budget=replace(job.budget, eps=eps), smoothing=scale * job.smoothing)


def _tested(path: Path, teacher: Classifier, images: ImageSet, job: Hardening) -> tuple[Rate, Rate]:
    checkpoint = Checkpoint.load(path)
    network = checkpoint.network().to(teacher.device).eval()
    adversary, clean, attacked = Adversary(job.budget, job.smoothing).strongest, [], []
    with teacher.seeded():
        for batch in images.tracked("Testing"):
            labels = teacher(batch).argmax(1)
            small = resampled(batch.to(teacher.device), checkpoint.geometry.shape)
            clean.append(replace(adversary, steps=0).withstood(network, small, labels))
            attacked.append(clean[-1] & adversary.withstood(network, small, labels))
    return rate(torch.cat(clean)), rate(torch.cat(attacked))
