"""What every attack shares: it is trusted for nothing but its search."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget, per_image
from meetsafe.attacks.task import Task
from meetsafe.models.classifier import plain_mode
from meetsafe.support.randomness import seeded


@dataclass(frozen=True)
class AttackResult:
    """One entry an image. `distance` is from the clean image, in the budget's norm."""

    images: Tensor
    success: Tensor
    distance: Tensor
    budget: Budget

    @staticmethod
    def joined(parts: Sequence["AttackResult"], device: torch.device | str) -> "AttackResult":
        images, success, distance = (
            torch.cat([getattr(part, name).to(device) for part in parts])
            for name in ("images", "success", "distance")
        )
        return AttackResult(images, success, distance, parts[0].budget)


@dataclass(frozen=True)
class Attack(ABC):
    """A search. `norms` lists those it has, its usual one first; any other only confines it."""

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    needs_budget: ClassVar[bool] = True
    needs_colour: ClassVar[bool] = False

    @abstractmethod
    def search(self, task: Task) -> Tensor:
        """A candidate for each image. Gradients are off, but for those that `task` takes."""

    def prepared(self, tasks: Iterable[Task]) -> "Attack":
        """The attack to run on each batch. Override this to see all of a call's batches first."""
        return self

    def as_searched(self, task: Task) -> Task:
        """Return the task that `search` is given. A channel may change its size."""
        return task.as_known_to_attacker()

    def received(self, sent: Tensor, task: Task) -> Tensor:
        """Return what the model gets when these images are sent. A channel may change them."""
        return sent

    @plain_mode()
    def attempt(self, task: Task) -> AttackResult:
        """Search, bring the result into the budget, and ask the exact objective about it."""
        # Indexing copies, so that no tensor made in inference mode meets autograd.
        task = task[torch.arange(len(task))]
        seed = int(torch.randint(2**62, (), generator=task.generator))
        with seeded(seed, task.objective.classifier.module_device):
            searched = self.as_searched(task)
            sent = task.budget.admit(self.search(searched), searched.clean)
        images, distance = self.received(sent, task), task.budget.distance(sent, searched.clean)
        success = task.goal.is_met(*task.objective.decide(images))
        return AttackResult(images, success, distance, task.budget)


class Best:
    """Each image's best candidate so far. It starts as the clean image."""

    def __init__(self, clean: Tensor) -> None:
        self.images = clean.clone()
        self.merit = clean.new_full((len(clean),), -torch.inf)

    @property
    def found(self) -> Tensor:
        return self.merit > -torch.inf

    def offer(
        self,
        images: Tensor,
        merit: Tensor,
        eligible: Tensor | bool = True,
        rows: Tensor | None = None,
    ) -> None:
        """Keep the eligible images that beat their row's best. `rows` places a partial batch."""
        # `where` does not make a GPU wait, as indexing by a mask would.
        places = slice(None) if rows is None else rows
        better = (merit > self.merit[places]) & eligible
        self.merit[places] = merit.detach().to(self.merit).where(better, self.merit[places])
        self.images[places] = images.where(per_image(better), self.images[places])


def last_or_fallback(task: Task, last: Tensor, fallback: Best) -> Tensor:
    """The last images of a search, but where only an earlier one won."""
    last = task.budget.filled(last, task.clean)
    lost = fallback.found & ~task.confirmed(last, fallback.found)
    return torch.where(per_image(lost), fallback.images, last)


def cosine(first: float, last: float, progress: float) -> float:
    """Cosine decay, as `progress` goes from 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
