"""What the two ways of training a sentinel share: soft labels, an adversary and a deadline."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from meetsafe.models.checkpoints import Checkpoint
from meetsafe.ops.margins import is_among
from meetsafe.sentinels.hardening.adversary import STRONG_STEPS, Adversary
from meetsafe.sentinels.hardening.soft_labels import as_targets
from meetsafe.support.feedback import warn
from meetsafe.team import Team
from meetsafe.training.trainer import Trainer

OVERFITTING_CHECKS, STEPS_BETWEEN_CHECKS = 25, 150
# An image's weight is its side's size to the power of minus this. At 1 the sides count equally.
BALANCING = 0.7


@dataclass(frozen=True)
class Lesson:
    """What a sentinel is taught. Its batches carry rows of these tables in place of labels.

    Attributes:
        labels: The model's soft label for each image.
        classes: The number of classes.
        adversary: Who attacks the images.
        deadline: The `time.monotonic` value at which training ends.
        features: What a pretrained backbone made of each clean image, if there is one.
    """

    labels: Tensor
    classes: int
    adversary: Adversary
    deadline: float
    features: Tensor

    @staticmethod
    def resumed(start: Checkpoint, classes: int, adversary: Adversary, began: float) -> "Lesson":
        """Return the lesson of an interrupted run, with the time that it had left."""
        _, seconds_left, steps = start.optimiser["standing"].tolist()
        labels, features = (
            start.optimiser["labels"],
            start.optimiser.get("features", torch.empty(0)),
        )
        adversary = replace(adversary, steps=int(steps))
        return Lesson(labels, classes, adversary, began + seconds_left, features)


class SentinelTrainer(Trainer):
    """Teaches soft labels on attacked images.

    Attributes:
        working: The module that the adversary attacks.
        attack_start: The share of the run at which the attack starts.
        full_budget: The share at which it reaches its budget.
    """

    working: nn.Module
    attack_start: ClassVar[float] = 0.0
    full_budget: ClassVar[float] = 0.3

    def __init__(
        self,
        network: nn.Module,
        loss: nn.Module,
        optimisers: Sequence[Optimizer],
        lesson: Lesson,
        team: Team,
        mixed_precision: bool,
    ) -> None:
        super().__init__(network, loss, optimisers, mixed_precision)
        self.lesson, self.team, self.adversary = lesson, team, lesson.adversary
        self.labels, self._checked = lesson.labels.to(self.device), (0.0, 0)
        self.weights = _balancing(self.labels[:, 0, 0].long(), lesson.adversary.harmless)

    def inputs(self, images: Tensor, rows: Tensor, done: float) -> tuple[Tensor, Tensor]:
        targets, budget = as_targets(self.labels[rows], self.lesson.classes), self.adversary.budget
        eps = budget.eps * min(1.0, done / self.full_budget) * (done > self.attack_start)
        adversary = replace(self.adversary, budget=replace(budget, eps=eps))
        attacked = adversary.attacked(self.working, images, targets.argmax(1))
        return attacked, targets * self.weights[rows, None]

    def after_step(self, images: Tensor, rows: Tensor, step: int, done: float) -> None:
        """Now and then, check for catastrophic overfitting and lengthen the attack if it shows."""
        due = done >= max(self.full_budget, self._checked[0] + 1 / OVERFITTING_CHECKS)
        if not due or step < self._checked[1] + STEPS_BETWEEN_CHECKS:
            return
        self._checked, top_classes = (done, step), self.labels[rows, 0, 0].long()
        was_training = self.working.training
        overfitted = self.adversary.finds_overfitting(self.working.eval(), images, top_classes)
        self.working.train(was_training)
        if any(self.team.gather(overfitted)):
            steps = min(STRONG_STEPS, 2 * self.adversary.steps + 1)
            warn(f"the sentinel began to overfit its attack, so that now takes {steps} steps")
            self.adversary = replace(self.adversary, steps=steps)

    def state(self, done: float) -> dict[str, Tensor]:
        numbers = [done, self.lesson.deadline - time.monotonic(), self.adversary.steps]
        own = {"labels": self.lesson.labels, "features": self.lesson.features}
        return super().state(done) | own | {"standing": torch.tensor(numbers, dtype=torch.float64)}

    def restore(self, start: Checkpoint) -> float:
        done = super().restore(start)
        if start.step:
            done = float(start.optimiser["standing"][0])
            self._checked = done, start.step
        return done

    def images_a_second(self, images: Tensor, rows: Tensor) -> float:
        """Take a few steps to time them. This spoils the network, so give it one to spare."""
        times = []
        for _ in range(2 if self.device.type == "cpu" else 3):
            began = time.perf_counter()
            self.step(images, rows, done=0.5)
            self.is_finite()  # This waits for the device.
            times.append(time.perf_counter() - began)
        return len(images) / min(times)


def _balancing(classes: Tensor, harmless: Sequence[int]) -> Tensor:
    """Return a weight for each image, by which harmless ones and others count about equally."""
    side = is_among(classes, harmless).long() if harmless else 0 * classes
    weights = torch.bincount(side).float().pow(-BALANCING)[side]
    return weights / weights.mean()
