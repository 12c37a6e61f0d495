"""Adversarial training of a sentinel, and the choice of its width."""

import time
from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor, nn

from meetsafe.models.checkpoints import Checkpoint
from meetsafe.sentinels.hardening.adversary import STRONG_STEPS, Adversary
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.hardening.muon import Muon
from meetsafe.sentinels.hardening.soft_labels import as_targets
from meetsafe.support.feedback import warn
from meetsafe.team import ALONE, Team
from meetsafe.training.batches import Batches
from meetsafe.training.examples import Examples
from meetsafe.training.regimes import Loss
from meetsafe.training.start import untrained
from meetsafe.training.trainer import Trainer

ARCHITECTURE = "sentinel"
MUON_RATE, ADAM_RATE = 0.03, 0.008
# The shares of the run at which the warm-up ends, the attack starts, and it reaches its budget.
WARMUP, ATTACK_START, FULL_BUDGET = 0.05, 0.15, 0.3
OVERFITTING_CHECKS, STEPS_BETWEEN_CHECKS = 25, 50
WIDTHS = (0.25, 0.375, 0.5, 0.75, 1.0, 1.5)
# A wider network pays only if there is time to show it this many images.
ENOUGH_IMAGES = 600_000


class SentinelTrainer(Trainer):
    """Teaches soft labels on attacked images. Muon trains all convolutions but the first."""

    def __init__(
        self, network: nn.Module, examples: Examples, job: Hardening, deadline: float, team: Team
    ) -> None:
        network.train().requires_grad_().to(memory_format=torch.channels_last)
        weights = list(network.parameters())
        hidden = [weight for weight in weights if weight.ndim == 4][1:]
        rest = [weight for weight in weights if all(weight is not each for each in hidden)]
        optimisers = Muon(hidden, MUON_RATE), torch.optim.Adam(rest, ADAM_RATE, fused=True)
        super().__init__(network, Loss(network, "plain", len(examples)), optimisers)
        self.examples, self.deadline, self.team = examples, deadline, team
        self.adversary, self._checked = Adversary(job.budget, job.smoothing), (0.0, 0)

    def rate(self, done: float) -> float:
        return min(0.02 + done / WARMUP, 1.05 * (1 - done))

    def inputs(self, images: Tensor, labels: Tensor, done: float) -> tuple[Tensor, Tensor]:
        targets, budget = as_targets(labels, self.examples.classes.count), self.adversary.budget
        eps = budget.eps * min(1.0, done / FULL_BUDGET) * (done > ATTACK_START)
        adversary = replace(self.adversary, budget=replace(budget, eps=eps))
        return adversary.attacked(self.network, images, targets.argmax(1)), targets

    def after_step(self, images: Tensor, labels: Tensor, step: int, done: float) -> None:
        """Now and then, check for catastrophic overfitting and lengthen the attack if it shows."""
        due = done >= max(FULL_BUDGET, self._checked[0] + 1 / OVERFITTING_CHECKS)
        if not due or step < self._checked[1] + STEPS_BETWEEN_CHECKS:
            return
        self._checked, top_classes = (done, step), labels[:, 0, 0].long()
        overfitted = self.adversary.finds_overfitting(self.network.eval(), images, top_classes)
        self.network.train()
        if any(self.team.gather(overfitted)):
            steps = min(STRONG_STEPS, 2 * self.adversary.steps + 1)
            warn(f"the sentinel began to overfit its attack, so that now takes {steps} steps")
            self.adversary = replace(self.adversary, steps=steps)

    def state(self, done: float) -> dict[str, Tensor]:
        numbers = [done, self.deadline - time.monotonic(), self.adversary.steps]
        standing = torch.tensor(numbers, dtype=torch.float64)
        return super().state(done) | {"labels": self.examples.labels, "standing": standing}

    def restore(self, start: Checkpoint) -> float:
        done = super().restore(start)
        if start.step:
            done, _, attack_steps = start.optimiser["standing"].tolist()
            self.adversary = replace(self.adversary, steps=int(attack_steps))
            self._checked = done, start.step
        return done


def labels_and_seconds_left(interrupted: Checkpoint) -> tuple[Tensor, float]:
    """The part of a `SentinelTrainer`'s state that is needed to build the trainer again."""
    return interrupted.optimiser["labels"], float(interrupted.optimiser["standing"][1])


def affordable_width(
    batches: Batches, job: Hardening, deadline: float, device: torch.device, team: Team
) -> float:
    """Time a step to find the widest network that can see enough images before the deadline."""
    examples, seconds = batches.examples, deadline - time.monotonic()
    images, labels = next(batches.stream(0, team, device))

    def is_affordable(width: float) -> bool:
        network = untrained(examples, ARCHITECTURE, width, 0).module.to(device)
        trainer, times = SentinelTrainer(network, examples, job, deadline, ALONE), []
        for _ in range(3):
            began = time.perf_counter()
            trainer.step(images, labels, done=1.0)
            trainer.is_finite()  # This waits for the device.
            times.append(time.perf_counter() - began)
        return team.gather(seconds / min(times) * team.size * len(images) >= ENOUGH_IMAGES)[0]

    return [WIDTHS[0], *takewhile(is_affordable, WIDTHS[1:])][-1]
