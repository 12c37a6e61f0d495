"""The base class of attacks. An attack only searches, and its result is checked separately."""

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
    """What `meetsafe.attack` returns, with one entry for each image.

    Attributes:
        images: The attacked images, as floats in [0, 1] shaped (N, C, H, W).
        success: Whether the attack reached its goal. On a guard, the image must also pass without a
            flag.
        distance: The distance from the clean image, in the budget's norm.
        budget: The norm and radius that the attack was held to.
    """

    images: Tensor
    success: Tensor
    distance: Tensor
    budget: Budget

    @staticmethod
    def joined(parts: Sequence["AttackResult"], device: torch.device | str) -> "AttackResult":
        """Concatenate results that have the same budget.

        Args:
            parts: At least one result.
            device: Where to put the tensors.

        Returns:
            One result with all the images, in order.
        """
        images, success, distance = (
            torch.cat([getattr(part, name).to(device) for part in parts])
            for name in ("images", "success", "distance")
        )
        return AttackResult(images, success, distance, parts[0].budget)


@dataclass(frozen=True)
class Attack(ABC):
    """The base class of attacks. Subclass it as a frozen dataclass, and implement `search`.

    The dataclass's fields are the attack's options.

    Attributes:
        norms: The norms in which it can search, with the default first. A budget in another norm
            only limits its result.
        needs_budget: Whether the user must give `eps`. Least-norm attacks set this to False.
        needs_colour: Whether it works only on RGB images.
        needs_gradients: Whether it can do nothing to a model that gives no gradients.
    """

    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")
    needs_budget: ClassVar[bool] = True
    needs_colour: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = True

    @abstractmethod
    def search(self, task: Task) -> Tensor:
        """Look for adversarial images. Gradients are off, except within `task.ascent`.

        Args:
            task: The clean images, the goal, the budget and the model or guard to attack.

        Returns:
            A candidate for each image, shaped like `task.clean`. The caller brings it into the
            budget and checks whether it succeeds.
        """

    def prepared(self, tasks: Iterable[Task]) -> "Attack":
        """Learn from all the batches before any is attacked, as a universal attack must.

        Args:
            tasks: A task for each batch of the call.

        Returns:
            The attack to run on each batch. By default it is this one.
        """
        return self

    def as_searched(self, task: Task) -> Task:
        """Limit a task to what the attacker knows. A channel may also resize its images.

        Args:
            task: The task on which success is judged.

        Returns:
            The task that `search` is given.
        """
        return task.as_known_to_attacker()

    def received(self, sent: Tensor, task: Task) -> Tensor:
        """Apply whatever happens to the images on their way to the model, such as JPEG.

        Args:
            sent: The images that the attacker sends.
            task: The task on which success is judged.

        Returns:
            The images that the model gets. By default they are unchanged.
        """
        return sent

    @plain_mode()
    def attempt(self, task: Task) -> AttackResult:
        """Search, bring the result into the budget, and check it on the exact model or guard.

        Args:
            task: One batch to attack.

        Returns:
            The attacked images, whether each one succeeded, and its distance from the clean image.
        """
        # Indexing copies, so that no tensor made in inference mode meets autograd.
        task = task[torch.arange(len(task))]
        seed = int(torch.randint(2**62, (), generator=task.generator))
        with seeded(seed, task.objective.classifier.module_device):
            searched = self.as_searched(task)
            found = searched.clean.clone()
            if (possible := task.goal.possible).any():
                found[possible] = self.search(searched[possible]).to(found)
            sent = task.budget.admit(found, searched.clean)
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
        """Keep each eligible image whose merit beats the best so far.

        If the images are only part of the batch, `rows` gives their indices in it.
        """
        # `where` does not make a GPU wait, as indexing by a mask would.
        places = slice(None) if rows is None else rows
        better = (merit > self.merit[places]) & eligible
        self.merit[places] = merit.detach().to(self.merit).where(better, self.merit[places])
        self.images[places] = images.where(per_image(better), self.images[places])


def last_or_fallback(task: Task, last: Tensor, fallback: Best) -> Tensor:
    """Return the last images of a search, or an earlier success where the last one fails."""
    last = task.budget.filled(last, task.clean)
    lost = fallback.found & ~task.confirmed(last, fallback.found)
    return torch.where(per_image(lost), fallback.images, last)


def cosine(first: float, last: float, progress: float) -> float:
    """Return a value that decays along a cosine as `progress` goes from 0 to 1."""
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
