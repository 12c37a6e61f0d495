"""A sentinel's network with its optimisers, and how wide it can afford to be."""

import time

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from meetsafe.models.classifier.tuned import has_bfloat16
from meetsafe.sentinels.hardening.adversary import Adversary
from meetsafe.sentinels.hardening.muon import Muon
from meetsafe.sentinels.hardening.teaching import as_targets
from meetsafe.team import ALONE, Team
from meetsafe.training.batches import Batches
from meetsafe.training.start import untrained
from meetsafe.training.state import check_finite

ARCHITECTURE = "sentinel"
MUON_RATE, ADAM_RATE = 0.03, 0.008
WIDTHS = (0.25, 0.375, 0.5, 0.75, 1.0, 1.5)
# A wider network pays only if there is time to show it this many images.
ENOUGH_IMAGES = 600_000


class Learner:
    def __init__(self, network: nn.Module, device: torch.device, team: Team) -> None:
        self.network, self.device = network.to(device).train().requires_grad_(), device
        network.to(memory_format=torch.channels_last)
        self.shared = DistributedDataParallel(network) if team.size > 1 else network
        weights = list(network.parameters())
        hidden = [weight for weight in weights if weight.ndim == 4][1:]
        rest = [weight for weight in weights if all(weight is not each for each in hidden)]
        self.optimisers = Muon(hidden, MUON_RATE), torch.optim.Adam(rest, ADAM_RATE, fused=True)

    @torch.enable_grad()
    def learn(self, images: Tensor, targets: Tensor, adversary: Adversary, rate: float) -> None:
        """One step, at this share of the peak learning rates."""
        low_precision = has_bfloat16(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, low_precision, cache_enabled=False):
            attacked = adversary.attacked(self.network, images, targets.argmax(1))
            loss = F.cross_entropy(self.shared(attacked).float(), targets)
        self.network.zero_grad()
        loss.backward()
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate * optimiser.defaults["lr"]
            optimiser.step()


def affordable_width(
    batches: Batches, adversary: Adversary, seconds: float, device: torch.device, team: Team
) -> float:
    """The widest network that can see enough images in this time, found by timing a step."""
    images, labels = next(batches.stream(0, team, device))
    targets = as_targets(labels, batches.examples.classes.count)

    def is_affordable(width: float) -> bool:
        learner = Learner(untrained(batches.examples, ARCHITECTURE, width, 0).module, device, ALONE)
        times = []
        for _ in range(3):
            began = time.perf_counter()
            learner.learn(images, targets, adversary, 0.0)
            check_finite(learner.network, 0)  # It waits for the device.
            times.append(time.perf_counter() - began)
        return team.gather(seconds / min(times) * team.size * len(images) >= ENOUGH_IMAGES)[0]

    chosen = WIDTHS[0]
    for width in WIDTHS[1:]:
        if not is_affordable(width):
            break
        chosen = width
    return chosen
