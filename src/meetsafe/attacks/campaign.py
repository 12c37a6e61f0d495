"""An attack on a whole set of images."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.objective import Copies, Objective
from meetsafe.attacks.task import Task
from meetsafe.data.images import Batch, ImageSet
from meetsafe.models.classifier import plain_mode
from meetsafe.support.feedback import progress


@dataclass(frozen=True)
class Campaign:
    """`labels` and `targets` have an entry for each row of the images' source."""

    attack: Attack
    objective: Objective
    images: ImageSet
    labels: Tensor
    targets: Tensor | None
    budget: Budget
    seed: int
    exact: bool
    key_known: bool = False

    def batches(self) -> Iterator[tuple[Batch, AttackResult]]:
        """Each batch with its result. The batch's `errors` say which entries mean nothing."""
        generator, classifier = torch.Generator().manual_seed(self.seed), self.objective.classifier
        copies, device = None if self.exact else Copies(self.objective), classifier.device

        def task_of(batch: Batch) -> Task:
            return Task(
                self.objective,
                batch.pixels.to(device),
                self.labels[batch.rows].to(device),
                None if self.targets is None else self.targets[batch.rows].to(device),
                self.budget,
                generator,
                copies,
                key_known=self.key_known,
            )

        def readable_tasks() -> Iterator[Task]:
            for batch in self.images.batches():
                if good := [place for place in range(len(batch.rows)) if place not in batch.errors]:
                    yield task_of(batch)[torch.tensor(good)]

        with plain_mode(), classifier.seeded(self.seed):
            attack = self.attack.prepared(readable_tasks())
        with progress("Attacking", len(self.images)) as advance:
            for batch in self.images.batches():
                yield batch, attack.attempt(task_of(batch))
                advance(len(batch.rows))

    def run(self, device: torch.device | str) -> AttackResult:
        """The whole result. An image that cannot be read is an error."""
        parts = []
        for batch, result in self.batches():
            self.images.refuse_errors(batch)
            parts.append(AttackResult.joined([result], device))
        return AttackResult.joined(parts, device)
