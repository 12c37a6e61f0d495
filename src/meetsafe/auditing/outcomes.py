"""Running an audit's trials, and what became of each image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, Run
from meetsafe.auditing.trials import Trial
from meetsafe.data.images import ImageSet
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.models.classifier import Classifier, Execution
from meetsafe.ops.gradients import gradient_of
from meetsafe.support.feedback import progress

PICTURED = 16


@dataclass(frozen=True)
class Outcome:
    """The guard's verdict on each image of one trial. `images` holds only the first few."""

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


class Trials:
    """Runs each trial on each batch as one cell."""

    def __init__(self, judge: Judge, run: Run, execution: Execution) -> None:
        self.judge, self.guarded, self.run, self.execution = judge, Guarded(judge), run, execution

    def outcomes(self, planned: Sequence[Trial], images: ImageSet, labels: Tensor) -> list[Outcome]:
        """`labels` has an entry for each row of the images' source."""
        # A trial goes to the same rank as the one whose wins it takes over.
        chains: dict[str, list[Trial]] = {}
        for trial in planned:
            chains[trial.name] = chains[trial.after] if trial.after else []
            chains[trial.name].append(trial)
        roots, batches = [trial.name for trial in planned if not trial.after], images.split()
        team = self.run.team
        with progress("Attacking", len(planned) * len(images)) as advance:

            def work(unit: tuple[int, str]) -> dict[str, Cell]:
                number, found = unit[0], dict[str, Cell]()
                (clean,), truth = batches[number], labels[batches[number].rows]
                for trial in chains[unit[1]]:
                    compute = partial(
                        self._attack, trial, clean, truth, found.get(trial.after or "")
                    )
                    found[trial.name] = self.run.cell({"batch": number, **asdict(trial)}, compute)
                    advance(team.size * len(clean))
                kept = 0 if number else PICTURED
                return {
                    n: cell | {"images": cell["images"][:kept].clone()} for n, cell in found.items()
                }

            done = team.share(work, list(product(range(len(batches)), roots)))
        cells = [[found[trial.name] for found in done if trial.name in found] for trial in planned]
        return [
            Outcome(trial, **{key: torch.cat([part[key] for part in parts]) for key in parts[0]})
            for trial, parts in zip(planned, cells, strict=True)
        ]

    def _attack(
        self, trial: Trial, clean: Tensor, labels: Tensor, earlier: Cell | None, seed: int
    ) -> Cell:
        classifier = self.guarded.classifier
        images, left = clean.cpu().clone(), torch.ones(len(clean), dtype=torch.bool)
        if earlier is not None:
            images = earlier["images"].clone()
            left = ~earlier["fooled"] | (earlier["flagged"] & trial.aware)
        if left.any():
            objective: Objective = self.guarded if trial.aware else Unguarded(classifier)
            own, truth = (part[left].to(classifier.device) for part in (clean, labels))
            generator = torch.Generator().manual_seed(seed)
            task = Task(objective, own, Goal(truth), trial.budget, generator, self.execution)
            result = trial.attack.attempt(replace(task, key_known=trial.aware and not trial.blind))
            # A later trial's failure says less than the nearest miss before it.
            taken = result.success.cpu() | (earlier is None)
            images[left.nonzero()[taken, 0]] = result.images.cpu()[taken]
        verdict = self.judge.verdict(images)
        return {
            "fooled": (verdict.label != labels) & verdict.logits.isfinite().all(1),
            **{
                name: getattr(verdict, name)
                for name in ("flagged", "label", "score", "signal_index")
            },
            "distance": trial.budget.distance(images, clean.cpu()),
            "images": images,
        }


def dead_gradients(classifier: Classifier, images: ImageSet, labels: Tensor) -> Tensor:
    """Whether each image's plain cross-entropy gradient is all zero or NaN."""
    dead = []
    for batch in images.batches():
        with torch.enable_grad():
            leaf = batch.pixels.to(classifier.device).clone().requires_grad_()
            truth = labels[batch.rows].to(leaf.device)
            loss = F.cross_entropy(classifier(leaf), truth, reduction="none")
            dead.append(~gradient_of(loss, leaf).flatten(1).any(1).cpu())
    return torch.cat(dead)
