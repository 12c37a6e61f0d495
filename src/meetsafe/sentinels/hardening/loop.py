"""Adversarial training that ends on time."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from meetsafe.models.checkpoints import Checkpoint
from meetsafe.sentinels.hardening.adversary import STRONG_STEPS, Adversary
from meetsafe.sentinels.hardening.job import Hardening
from meetsafe.sentinels.hardening.learner import Learner
from meetsafe.sentinels.hardening.teaching import as_targets
from meetsafe.support.feedback import progress, warn
from meetsafe.support.randomness import seeded
from meetsafe.team import Team
from meetsafe.training.batches import Batches, seed_from
from meetsafe.training.loop import SAVE_EVERY_SECONDS
from meetsafe.training.state import check_finite, restore_state, state_of

# Shares of the run: the rate rises, there is no attack yet, and the attack grows to its budget.
WARMUP, UNATTACKED, GROWING = 0.05, 0.15, 0.3
OVERFITTING_CHECKS, STEPS_BETWEEN_CHECKS = 25, 50
FEWEST_STEPS = 20


@dataclass(frozen=True)
class Standing:
    """What a resumed run needs beside its weights: the share done, and the seconds left."""

    labels: Tensor
    done: float
    seconds: float
    attack_steps: int = 1

    def tensors(self) -> dict[str, Tensor]:
        numbers = [self.done, self.seconds, self.attack_steps]
        return {"labels": self.labels, "standing": torch.tensor(numbers, dtype=torch.float64)}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Standing":
        done, seconds, attack_steps = checkpoint.optimiser["standing"].tolist()
        return cls(checkpoint.optimiser["labels"], done, seconds, int(attack_steps))


def train_sentinel(
    start: Checkpoint,
    standing: Standing,
    deadline: float,
    job: Hardening,
    batches: Batches,
    device: torch.device,
    path: Path,
    team: Team,
) -> None:
    """Train from `start` until the deadline, as `time.monotonic` tells it, or the last epoch."""
    learner = Learner(start.network(), device, team)
    network, most = learner.network, job.epochs * batches.per_epoch
    stored = {k: v for k, v in start.optimiser.items() if k not in standing.tensors()}
    restore_state(network, stored, *learner.optimisers)
    adversary = Adversary(job.budget, job.smoothing, standing.attack_steps)
    began = saved_at = time.monotonic()
    done, checked = standing.done, (standing.done, start.step)

    def share_after(step: int) -> float:
        used = (time.monotonic() - began) / max(deadline - began, 1e-9)
        by_time = min(standing.done + (1 - standing.done) * used, step / FEWEST_STEPS)
        # Every rank follows the first one's clock.
        return team.gather(min(1.0, max(by_time, step / most)))[0]

    def save(step: int) -> None:
        check_finite(network, step)
        now = Standing(standing.labels, done, deadline - time.monotonic(), adversary.steps)
        parts = state_of(network, *learner.optimisers) | now.tensors() if done < 1 else {}
        state = replace(start, step=step, steps=math.ceil(step / done), optimiser=parts)
        replace(state, weights=network.state_dict()).save(path)

    with progress("Hardening, in percent", 100 - int(100 * done)) as advance:
        stream = batches.stream(start.step, team, device)
        for step, (images, labels) in enumerate(stream, start.step + 1):
            targets = as_targets(labels, batches.examples.classes.count)
            eps = job.budget.eps * min(1.0, done / GROWING) * (done > UNATTACKED)
            grown = replace(adversary, budget=replace(job.budget, eps=eps))
            with seeded(seed_from(job.seed, step, team.rank + 1), device):
                learner.learn(images, targets, grown, min(0.02 + done / WARMUP, 1.05 * (1 - done)))
                due = done >= max(GROWING, checked[0] + 1 / OVERFITTING_CHECKS)
                if due and step >= checked[1] + STEPS_BETWEEN_CHECKS:
                    checked = done, step
                    adversary = _strong_enough(adversary, learner, images, targets.argmax(1), team)
            before, done = done, share_after(step)
            advance(int(100 * done) - int(100 * before))
            if team.is_main and (done == 1 or time.monotonic() - saved_at >= SAVE_EVERY_SECONDS):
                save(step)
                saved_at = time.monotonic()
            if done == 1:
                break
    team.gather(None)


def _strong_enough(
    adversary: Adversary, learner: Learner, images: Tensor, labels: Tensor, team: Team
) -> Adversary:
    """The adversary, with more steps if the network has learned to mislead it."""
    outwitted = adversary.is_outwitted(learner.network.eval(), images, labels)
    learner.network.train()
    if not any(team.gather(outwitted)):
        return adversary
    steps = min(STRONG_STEPS, 2 * adversary.steps + 1)
    warn(f"the sentinel began to overfit its attack, so that now takes {steps} steps")
    return replace(adversary, steps=steps)
