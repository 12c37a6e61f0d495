"""Training that gives the same result however often it is killed and resumed."""

import math
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from meetsafe.bayes.layers import bayesian_layers, kl
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.tuned import has_bfloat16
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded
from meetsafe.team import ALONE, Team
from meetsafe.training.batches import Batches, seed_from
from meetsafe.training.examples import PADDING, Examples
from meetsafe.training.recipe import Recipe, radius_in_pixels
from meetsafe.training.regimes import half_attacked, losses
from meetsafe.training.start import starting_point
from meetsafe.training.state import check_finite, restore_state, state_of

MOMENTUM = 0.9
SAVE_EVERY_SECONDS = 30.0


class Logits(nn.Module):
    """A copy of a trained model, fed and read as its classifier does."""

    def __init__(self, base: Classifier, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.classifier = base.variant(Classifier, replace(base.model, module=network))

    def forward(self, images: Tensor) -> Tensor:
        # Not every model takes channels-last input.
        return self.classifier.bare_logits(images.contiguous())


class Loss(nn.Module):
    """The regime's mean loss. With Bayesian layers, that is the negative evidence lower bound."""

    def __init__(self, logits: nn.Module, regime: str, examples: int) -> None:
        super().__init__()
        self.logits, self.regime, self.examples = logits, regime, examples

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return losses(self.regime, self.logits(images), labels).mean() + kl(self) / self.examples


def _optimiser(
    network: nn.Module, recipe: Recipe, stored: dict[str, Tensor]
) -> torch.optim.Optimizer:
    weights, groups = dict(network.named_parameters()), defaultdict(list)
    # The prior takes the place of weight decay.
    with_prior = {w for layer in bayesian_layers(network).values() for w in layer.parameters()}
    for name, weight in weights.items():
        speed = recipe.deviation_speed if weight in with_prior and name.endswith("_rho") else 1.0
        groups[speed, 0.0 if weight in with_prior else recipe.weight_decay].append(weight)
    kind = (
        partial(torch.optim.SGD, momentum=MOMENTUM)
        if recipe.optimiser == "sgd"
        else torch.optim.AdamW
    )
    optimiser = kind(
        [{"params": own, "speed": s, "weight_decay": d} for (s, d), own in groups.items()],
        fused=True,
    )
    restore_state(network, stored, optimiser)
    return optimiser


@torch.inference_mode(False)
@torch.enable_grad()
def train_network(
    examples: Examples,
    recipe: Recipe,
    path: Path,
    device: torch.device,
    team: Team = ALONE,
    base: Classifier | None = None,
) -> None:
    """Train a new network, or a copy of `base`. The checkpoint at `path`, if any, is resumed."""
    start, network = starting_point(examples, recipe, path, base)
    # No rank may write before all have read.
    team.gather(None)
    if start.step == start.steps:
        return
    logits = network.to(device).train().requires_grad_()
    if start.blueprint is not None:
        network.to(memory_format=torch.channels_last)
    if base is not None and (start.blueprint is None or start.mean or start.std):
        logits = Logits(base, network)
    optimiser = _optimiser(network, recipe, start.optimiser)
    loss_of: nn.Module = Loss(logits, recipe.regime, len(examples))
    if team.size > 1:
        loss_of = DistributedDataParallel(loss_of, find_unused_parameters=start.blueprint is None)
    radius = radius_in_pixels(recipe.radius, recipe.space, examples.std)
    eps = radius / math.sqrt(math.prod(examples.geometry.shape))
    batches = Batches(examples, recipe.batch_size, recipe.flip, PADDING * recipe.crop, recipe.seed)
    low_precision = recipe.mixed_precision and has_bfloat16(device)

    def save(step: int) -> None:
        check_finite(network, step)
        parts = state_of(network, optimiser) if step < start.steps else {}
        replace(start, step=step, weights=network.state_dict(), optimiser=parts).save(path)

    saved_at = time.monotonic()
    with (
        progress("Training", start.steps - start.step) as advance,
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        stream = islice(batches.stream(start.step, team, device), start.steps - start.step)
        for step, (images, labels) in enumerate(stream, start.step + 1):
            with (
                # So that Bayesian layers and dropout draw the same after a kill.
                seeded(seed_from(recipe.seed, step, team.rank + 1), device),
                # Within a caller's own autocast, cached casts would outlive the weights' update.
                torch.autocast(device.type, torch.bfloat16, low_precision, cache_enabled=False),
            ):
                if recipe.regime == "al":
                    images = half_attacked(logits, images, labels, eps)
                loss = loss_of(images, labels)
            optimiser.zero_grad()
            loss.backward()
            for group in optimiser.param_groups:
                group["lr"] = group["speed"] * recipe.rate_at((step - 0.5) / start.steps)
            optimiser.step()
            advance(1)
            if team.is_main and (
                step == start.steps or time.monotonic() - saved_at >= SAVE_EVERY_SECONDS
            ):
                save(step)
                saved_at = time.monotonic()
    team.gather(None)
