"""Running one of an audit's trials, and what became of each image."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, Run, joined
from meetsafe.auditing.trials import INFORMED, OWN_COPY, Trial
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.models.classifier import Classifier, Execution, plain_mode
from meetsafe.ops.gradients import gradient_of
from meetsafe.ops.margins import is_among
from meetsafe.support.randomness import seeded
from meetsafe.support.storage import tensor_digest


@dataclass(frozen=True)
class Outcome:
    """The guard's verdict on each attacked image of an audit, after one trial.

    All its tensors are on the CPU, and are 0 where the trial was not `tried`. `distance` is that of
    the image that the attacker sent. `images` holds only the first few.
    """

    trial: Trial
    tried: Tensor
    fooled: Tensor
    flagged: Tensor
    label: Tensor
    score: Tensor
    signal_index: Tensor
    distance: Tensor
    images: Tensor

    @property
    def evaded(self) -> Tensor:
        return self.fooled & ~self.flagged

    @property
    def sampled(self) -> Tensor:
        """The images that it was tried on whatever other attacks did, which make a fair sample."""
        return self.tried & (torch.arange(len(self.tried)) < self.trial.sample)


def evaded_in(cell: Cell) -> Tensor:
    return cell["fooled"] & ~cell["flagged"]


def on_any(hits: Iterable[Tensor]) -> Tensor:
    """Return, for each image, whether any of the trials hit it."""
    return torch.stack(list(hits)).any(0)


def flaggable(labels: Tensor, harmless: tuple[int, ...]) -> Tensor:
    """Return which labels can be flagged: the harmless ones, or all if none is harmless."""
    return is_among(labels, harmless) if harmless else labels >= 0


def at_rate(judge: Judge, rate: float) -> Judge:
    """Return the same guard with its threshold set for another alarm rate."""
    scorer = copy.copy(judge.scorer)
    scorer.calibration = replace(scorer.calibration, rate=rate)
    return replace(judge, scorer=scorer)


@dataclass(frozen=True)
class TrialRunner:
    """Runs a trial on some images, and stores the result as a cell.

    Attributes:
        judge: The guard.
        own_copy: The guard that the attacker fitted, if there is one.
        run: The store of cells, with the processes that share the work.
        execution: How the networks are run during searches.
        labels: The true class of each row of the images' source.
    """

    judge: Judge
    own_copy: Judge | None
    run: Run
    execution: Execution
    labels: Tensor

    def cell(self, trial: Trial, images: ImageSet, earlier: Cell | None) -> Cell:
        """Attack and judge the images. `earlier` is their result in the trial `trial.after`."""
        settings = trial.settings() | {"rows": images.rows.tolist()}
        if trial.attacker == OWN_COPY and self.own_copy is not None:
            settings["copy"] = tensor_digest(self.own_copy.scorer.calibration.learned).hex()
        return self.run.cell(settings, partial(self._computed, trial, images, earlier))

    def _computed(self, trial: Trial, images: ImageSet, earlier: Cell | None, seed: int) -> Cell:
        judge = self.judge if trial.alarm_rate is None else at_rate(self.judge, trial.alarm_rate)
        classifier, generator = judge.scorer.classifier, torch.Generator().manual_seed(seed)
        objective, tasks = self._objective(trial, judge), []
        for batch in images.split():
            clean, labels = (t.to(classifier.device) for t in (*batch, self.labels[batch.rows]))
            goal = Goal(labels, allowed=judge.scorer.harmless)
            # The attacker has the key of their own guard.
            given = objective, clean, goal, trial.budget, generator, self.execution
            tasks.append(Task(*given, key_known=trial.attacker in {OWN_COPY, INFORMED}))
        with plain_mode(), seeded(seed, classifier.device):
            attack = trial.attack if trial.channel else trial.attack.prepared(tasks)
        cells, trial = [], replace(trial, attack=attack)
        for number, task in enumerate(tasks):
            if earlier is None:
                result = attack.attempt(task)
                sent = result.images, result.distance
            else:
                rows = slice(number * images.batch_size, (number + 1) * images.batch_size)
                sent = _continued(trial, task, {key: part[rows] for key, part in earlier.items()})
            cells.append(_judged(judge, task, *sent))
        return joined(cells)

    def _objective(self, trial: Trial, judge: Judge) -> Objective:
        if trial.attacker == OWN_COPY and self.own_copy is not None:
            return Guarded(self.own_copy)
        return Guarded(judge) if trial.knows_guard else Unguarded(judge.scorer.classifier)


def _continued(trial: Trial, task: Task, earlier: Cell) -> tuple[Tensor, Tensor]:
    """Send an earlier trial's images through a channel, or attack some of the clean ones again."""
    images = earlier["images"].to(task.clean.device, copy=True)
    if trial.channel is not None:
        received = trial.channel.received(images, task.objective.classifier.geometry)
        return received, earlier["distance"]
    won = evaded_in(earlier) if trial.knows_guard else earlier["fooled"]
    if trial.retests:
        images = task.clean.clone()
    if len(rows := (won == trial.retests).nonzero()[:, 0].to(images.device)):
        result = trial.attack.attempt(task[rows])
        # Where this trial fails too, the earlier trial's nearest miss is kept.
        images[rows[result.success]] = result.images[result.success]
    return images, trial.budget.distance(images, task.clean)


def _judged(judge: Judge, task: Task, images: Tensor, distance: Tensor) -> Cell:
    verdict = judge.verdict(images)
    unanswered = ~verdict.logits.isfinite().all(1)
    return {
        "fooled": task.goal.to(unanswered.device).is_met(verdict.label, unanswered),
        "flagged": verdict.flagged,
        "label": verdict.label,
        "score": verdict.score,
        "signal_index": verdict.signal_index,
        "distance": distance.cpu(),
        "images": images.cpu(),
    }


def dead_gradients(classifier: Classifier, images: ImageSet, labels: Tensor) -> Tensor:
    """Return whether each image's plain cross-entropy gradient is all zero or NaN."""
    dead = []
    for batch in images.batches():
        with torch.enable_grad():
            leaf = batch.pixels.to(classifier.device).clone().requires_grad_()
            truth = labels[batch.rows].to(leaf.device)
            loss = F.cross_entropy(classifier(leaf), truth, reduction="none")
            dead.append(~gradient_of(loss, leaf).flatten(1).any(1).cpu())
    return torch.cat(dead)
