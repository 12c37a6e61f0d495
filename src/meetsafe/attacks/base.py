"""What every attack shares: it is trusted for nothing but its search."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from meetsafe.attacks.budget import Budget, per_image
from meetsafe.attacks.objective import Objective
from meetsafe.attacks.task import Task
from meetsafe.classifier import plain_mode
from meetsafe.data.images import ImageSet


@dataclass(frozen=True)
class AttackResult:
    """One entry an image. `distance` is from the clean image, in the budget's norm."""

    images: Tensor
    success: Tensor
    distance: Tensor
    budget: Budget

    def to(self, device: torch.device) -> "AttackResult":
        images, success, distance = (
            t.to(device) for t in (self.images, self.success, self.distance)
        )
        return AttackResult(images, success, distance, self.budget)


@dataclass(frozen=True)
class Attack(ABC):
    """A search. `norms` lists those it has, its usual one first; a least-norm one needs no eps."""

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    least_norm: ClassVar[bool] = False

    def __post_init__(self) -> None:
        steps = getattr(self, "steps", 1)
        if not isinstance(steps, int) or steps < 1:
            raise ValueError(f"steps must be a whole number of at least 1, not {steps!r}")

    @abstractmethod
    def search(self, task: Task) -> Tensor:
        """A candidate for each image. Gradients are off, but for those that `task` takes."""

    def attempt(self, task: Task) -> AttackResult:
        """Search, bring the result into the budget, and ask the exact objective about it."""
        with plain_mode():
            # Indexing copies, so that no tensor made in inference mode meets autograd.
            task = task[torch.arange(len(task))]
            images = task.budget.admit(self.search(task), task.clean)
            distance = task.budget.distance(images, task.clean)
            return AttackResult(images, task.succeeded(images), distance, task.budget)

    def run(
        self,
        objective: Objective,
        images: ImageSet,
        labels: Tensor,
        targets: Tensor | None,
        budget: Budget,
        seed: int,
    ) -> AttackResult:
        """Attack every image, a batch at a time. The result is on the CPU."""
        generator, device = torch.Generator().manual_seed(seed), objective.classifier.device
        found = torch.empty(len(images), *images.geometry.shape)
        success, distance = torch.empty(len(images), dtype=torch.bool), torch.empty(len(images))
        rows = slice(0, 0)
        for clean in images.tracked("Attacking"):
            rows = slice(rows.stop, rows.stop + len(clean))
            aims = None if targets is None else targets[rows].to(device)
            task = Task(
                objective, clean.to(device), labels[rows].to(device), aims, budget, generator
            )
            result = self.attempt(task)
            found[rows], success[rows] = result.images, result.success
            distance[rows] = result.distance
        return AttackResult(found, success, distance, budget)


class Best:
    """Each image's best candidate so far. It starts as the clean image."""

    def __init__(self, clean: Tensor) -> None:
        self.images = clean.clone()
        self.merit = clean.new_full((len(clean),), -torch.inf)

    @property
    def found(self) -> Tensor:
        return self.merit > -torch.inf

    def offer(self, images: Tensor, merit: Tensor, eligible: Tensor | bool = True) -> None:
        better = (merit > self.merit) & eligible
        self.merit = torch.where(better, merit.to(self.merit), self.merit)
        self.images = torch.where(per_image(better), images, self.images)
