"""An attack on a whole set of images."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from meetsafe.attacks.base import Attack, AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective
from meetsafe.attacks.task import Task
from meetsafe.data.images import Batch, ImageSet
from meetsafe.models.classifier import Execution, plain_mode
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded


@dataclass(frozen=True)
class Campaign:
    """An attack and all that it needs. `goal` has an entry for each row of the images' source."""

    attack: Attack
    objective: Objective
    images: ImageSet
    goal: Goal
    budget: Budget
    seed: int
    exact: bool = False
    key_known: bool = False

    def batches(self) -> Iterator[tuple[Batch, AttackResult]]:
        """Yield each batch with its result. The batch's `errors` say which entries mean nothing."""
        generator = torch.Generator().manual_seed(self.seed)
        device = self.objective.classifier.device
        execution = Execution.for_search(self.objective.layers, exact=self.exact)

        def task_of(batch: Batch) -> Task:
            clean, goal = batch.pixels.to(device), self.goal[torch.tensor(batch.rows)].to(device)
            given = self.objective, clean, goal, self.budget, generator, execution
            return Task(*given, key_known=self.key_known)

        def readable_tasks() -> Iterator[Task]:
            for batch in self.images.batches():
                if good := [place for place in range(len(batch.rows)) if place not in batch.errors]:
                    yield task_of(batch)[torch.tensor(good)]

        with plain_mode(), seeded(self.seed, self.objective.classifier.module_device):
            attack = self.attack.prepared(readable_tasks())
        with progress("Attacking", len(self.images)) as advance:
            for batch in self.images.batches():
                yield batch, attack.attempt(task_of(batch))
                advance(len(batch.rows))

    def run(self, device: torch.device | str) -> AttackResult:
        """Return the whole result. An image that cannot be read is an error."""
        parts = []
        for batch, result in self.batches():
            self.images.refuse_errors(batch)
            parts.append(AttackResult.joined([result], device))
        return AttackResult.joined(parts, device)
