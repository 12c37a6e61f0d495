"""Running an audit's trials, and what became of each image."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.objective import Copies, Objective, Unguarded
from meetsafe.attacks.task import Task, gradient_of
from meetsafe.data.images import ImageSet
from meetsafe.evaluation.runs import Cell, Run
from meetsafe.evaluation.trials import Trial
from meetsafe.feedback import progress
from meetsafe.guard.core import Guard

PICTURED = 16


@dataclass(frozen=True)
class Outcome:
    """The guard's word on each attacked image. `images` holds only the first few."""

    trial: Trial
    fooled: Tensor
    flagged: Tensor
    label: Tensor
    score: Tensor
    blame: Tensor
    distance: Tensor
    images: Tensor

    @property
    def evaded(self) -> Tensor:
        return self.fooled & ~self.flagged


class Trials:
    """Runs each trial on each batch as one cell."""

    def __init__(self, guard: Guard, run: Run, *, exact: bool) -> None:
        self.guard, self.run = guard, run
        self.copies = None if exact else Copies(guard)

    def outcomes(self, planned: Sequence[Trial], images: ImageSet, labels: Tensor) -> list[Outcome]:
        """`labels` has an entry for each row of the images' source."""
        cells: dict[str, list[Cell]] = {trial.name: [] for trial in planned}
        with progress("Attacking", len(planned) * len(images)) as advance:
            for number, batch in enumerate(images.batches()):
                found: dict[str, Cell] = {}
                for trial in planned:
                    earlier = found[trial.after] if trial.after else None
                    compute = partial(
                        self._attack, trial, batch.pixels, labels[batch.rows], earlier
                    )
                    cell = self.run.cell({"batch": number, **asdict(trial)}, compute)
                    found[trial.name] = cell
                    cells[trial.name].append(
                        cell | {"images": cell["images"][: 0 if number else PICTURED].clone()}
                    )
                    advance(len(batch.rows))
        return [
            Outcome(trial, **{key: torch.cat([part[key] for part in parts]) for key in parts[0]})
            for trial, parts in zip(planned, cells.values(), strict=True)
        ]

    def _attack(
        self, trial: Trial, clean: Tensor, labels: Tensor, earlier: Cell | None, seed: int
    ) -> Cell:
        classifier = self.guard.classifier
        images, left = clean.cpu().clone(), torch.ones(len(clean), dtype=torch.bool)
        if earlier is not None:
            images = earlier["images"].clone()
            left = ~earlier["fooled"] | (earlier["flagged"] & trial.aware)
        if left.any():
            objective: Objective = self.guard if trial.aware else Unguarded(classifier)
            own, truth = (part[left].to(classifier.device) for part in (clean, labels))
            generator = torch.Generator().manual_seed(seed)
            task = Task(objective, own, truth, None, trial.budget, generator, self.copies)
            result = trial.attack.attempt(task)
            # A later trial's failure says less than the nearest miss before it.
            taken = result.success.cpu() | (earlier is None)
            images[left.nonzero()[taken, 0]] = result.images.cpu()[taken]
        verdict = self.guard.judge(images)
        return {
            "fooled": (verdict.label != labels) & verdict.logits.isfinite().all(1),
            **{name: getattr(verdict, name) for name in ("flagged", "label", "score", "blame")},
            "distance": trial.budget.distance(images, clean.cpu()),
            "images": images,
        }


def dead_gradients(guard: Guard, images: ImageSet, labels: Tensor) -> Tensor:
    """Whether each image's plain cross-entropy gradient is all zero or NaN."""
    dead = []
    for batch in images.batches():
        with torch.enable_grad():
            leaf = batch.pixels.to(guard.classifier.device).clone().requires_grad_()
            truth = labels[batch.rows].to(leaf.device)
            loss = F.cross_entropy(guard.classifier(leaf), truth, reduction="none")
            dead.append(~gradient_of(loss, leaf).flatten(1).any(1).cpu())
    return torch.cat(dead)
