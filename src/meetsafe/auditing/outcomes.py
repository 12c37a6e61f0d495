"""Running an audit's trials, and what became of each image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.base import Attack
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, Run, joined
from meetsafe.auditing.trials import Trial
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.models.classifier import Classifier, Execution, plain_mode
from meetsafe.ops.gradients import gradient_of
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded

# How many of the attacked images are kept for the report's gallery.
PICTURED = 16


@dataclass(frozen=True)
class Outcome:
    """The guard's verdict on each image of one trial. All its tensors are on the CPU.

    `distance` is that of the image that the attacker sent. `images` holds only the first few.
    """

    trial: Trial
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


class TrialRunner:
    """Runs trials, and stores each one's result on each batch as a cell.

    Args:
        judge: The guard.
        run: The store of cells, with the processes that share the work.
        execution: How the networks are run during searches.
        labels: The true class of each row of the images' source.
    """

    def __init__(self, judge: Judge, run: Run, execution: Execution, labels: Tensor) -> None:
        self.judge, self.guarded = judge, Guarded(judge)
        self.run, self.execution, self.labels = run, execution, labels

    def outcomes(self, planned: Sequence[Trial], images: ImageSet) -> list[Outcome]:
        """Run every trial on every image."""
        # A trial runs in the same process as the one whose images it starts from.
        chains: dict[str, list[Trial]] = {}
        for trial in planned:
            chains[trial.name] = chains[trial.after] if trial.after else []
            chains[trial.name].append(trial)
        jobs = [
            (chains[trial.name], number, part)
            for trial in planned
            if not trial.after
            for number, part in enumerate([images] if _prepares(trial.attack) else images.split())
        ]
        with progress("Attacking", len(planned) * len(images)) as advance:

            def work(job: tuple[list[Trial], int, ImageSet]) -> dict[str | None, Cell]:
                (chain, number, part), found = job, dict[str | None, Cell]()
                for trial in chain:
                    compute = partial(self._cell, trial, part, found.get(trial.after))
                    found[trial.name] = self.run.cell({"batch": number} | trial.settings(), compute)
                    advance(self.run.team.size * len(part))
                kept = 0 if number else PICTURED
                return {n: c | {"images": c["images"][:kept].clone()} for n, c in found.items()}

            done = self.run.team.share(work, jobs)
        return [
            Outcome(trial, **joined([found[trial.name] for found in done if trial.name in found]))
            for trial in planned
        ]

    def _cell(self, trial: Trial, part: ImageSet, earlier: Cell | None, seed: int) -> Cell:
        """Attack and judge some images. With an `earlier` cell, they are a single batch."""
        classifier, generator = self.guarded.classifier, torch.Generator().manual_seed(seed)
        objective = self.guarded if trial.knows_guard else Unguarded(classifier)
        key_known = trial.knows_guard and trial.knows_key

        def task_of(batch: ImageSet) -> Task:
            clean, labels = (t.to(classifier.device) for t in (*batch, self.labels[batch.rows]))
            given = objective, clean, Goal(labels), trial.budget, generator, self.execution
            return Task(*given, key_known=key_known)

        if earlier is not None:
            return self._continued(trial, task_of(part), earlier)
        with plain_mode(), seeded(seed, classifier.device):
            attack = trial.attack.prepared(map(task_of, part.split()))
        cells: list[Cell] = []
        for task in map(task_of, part.split()):
            result = attack.attempt(task)
            cell = self._judged(task, result.images, result.distance)
            # Nothing starts from the images of a cell with several batches, and they fill memory.
            cells.append(cell | {"images": cell["images"][:0].clone()} if cells else cell)
        return joined(cells)

    def _continued(self, trial: Trial, task: Task, earlier: Cell) -> Cell:
        """Send an earlier trial's images through a channel, or attack those on which it failed."""
        images = earlier["images"].to(task.clean.device, copy=True)
        if trial.channel is not None:
            received = trial.channel.received(images, task.objective.classifier.geometry)
            return self._judged(task, received, earlier["distance"])
        failed = ~earlier["fooled"] | (earlier["flagged"] & trial.knows_guard)
        if len(rows := failed.nonzero()[:, 0].to(images.device)):
            result = trial.attack.attempt(task[rows])
            # Where this trial fails too, the earlier trial's nearest miss is kept.
            images[rows[result.success]] = result.images[result.success]
        return self._judged(task, images, trial.budget.distance(images, task.clean))

    def _judged(self, task: Task, images: Tensor, distance: Tensor) -> Cell:
        verdict = self.judge.verdict(images)
        return {
            "fooled": (verdict.label != task.goal.labels.cpu()) & verdict.logits.isfinite().all(1),
            "flagged": verdict.flagged,
            "label": verdict.label,
            "score": verdict.score,
            "signal_index": verdict.signal_index,
            "distance": distance.cpu(),
            "images": images.cpu(),
        }


def _prepares(attack: Attack) -> bool:
    """Whether the attack loads or learns something first, so that one cell must hold all images."""
    return type(attack).prepared is not Attack.prepared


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
