"""Training a small convolutional sentinel from random weights, and choosing its width."""

import time
from itertools import takewhile

import torch
from torch import nn

from meetsafe.sentinels.hardening.muon import Muon
from meetsafe.sentinels.hardening.trainer import Lesson, SentinelTrainer
from meetsafe.team import ALONE, Team
from meetsafe.training.batches import Batches
from meetsafe.training.regimes import Loss
from meetsafe.training.start import untrained

ARCHITECTURE = "sentinel"
BATCH_SIZE = 128
MUON_RATE, ADAM_RATE, WARMUP = 0.03, 0.008, 0.05
WIDTHS = (0.25, 0.375, 0.5, 0.75, 1.0, 1.5)
# A wider network pays only if there is time to show it this many images.
ENOUGH_IMAGES = 600_000


class NewNetworkTrainer(SentinelTrainer):
    """Muon trains all convolutions but the first, and Adam the rest."""

    attack_start = 0.15

    def __init__(self, network: nn.Module, lesson: Lesson, team: Team) -> None:
        network.train().requires_grad_().to(memory_format=torch.channels_last)
        weights = list(network.parameters())
        hidden = [weight for weight in weights if weight.ndim == 4][1:]
        rest = [weight for weight in weights if all(weight is not each for each in hidden)]
        optimisers = Muon(hidden, MUON_RATE), torch.optim.Adam(rest, ADAM_RATE, fused=True)
        loss, self.working = Loss(network, "plain", len(lesson.labels)), network
        super().__init__(network, loss, optimisers, lesson, team, mixed_precision=True)

    def rate(self, done: float) -> float:
        return min(0.02 + done / WARMUP, 1.05 * (1 - done))


def affordable_width(batches: Batches, lesson: Lesson, device: torch.device, team: Team) -> float:
    """Time a step to find the widest network that can see enough images before the deadline."""
    batch, seconds = next(batches.stream(0, team, device)), lesson.deadline - time.monotonic()

    def is_affordable(width: float) -> bool:
        network = untrained(batches.examples, ARCHITECTURE, width, 0).module.to(device)
        speed = NewNetworkTrainer(network, lesson, ALONE).images_a_second(*batch)
        return team.gather(seconds * speed * team.size >= ENOUGH_IMAGES)[0]

    return [WIDTHS[0], *takewhile(is_affordable, WIDTHS[1:])][-1]
