"""Training that gives the same result however often it is killed and resumed."""

import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from meetsafe.classifier.tuned import has_bfloat16
from meetsafe.feedback import progress
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.checkpoints import KIND, Checkpoint
from meetsafe.storage import check_replaceable, tensor_digest
from meetsafe.team import ALONE, Team
from meetsafe.training.examples import Examples, augmented, draw_moves
from meetsafe.training.recipe import Recipe, radius_in_pixels
from meetsafe.training.regimes import half_attacked, losses

MOMENTUM = 0.9
SAVE_EVERY_SECONDS = 30.0
# Batch normalisation needs this many images on each rank.
SMALLEST_SHARE = 2


def _starting_point(examples: Examples, recipe: Recipe, path: Path) -> Checkpoint:
    """The checkpoint of this very job, or a new one. Any other file at the path is kept safe."""
    data = tensor_digest(torch.stack([examples.hashes, examples.labels])).hex()
    job = {"recipe": asdict(recipe), "data": data}
    if path.exists():
        check_replaceable(path, KIND)
        if (stored := Checkpoint.load(path)).job != job:
            raise ValueError(
                f"{path}: was trained with other settings or data; choose another name"
            )
        return stored
    geometry, classes = examples.geometry, examples.classes
    blueprint = Blueprint(
        recipe.architecture, recipe.width, geometry.channels, classes.count, recipe.regime == "rce"
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(recipe.seed)
        network = Network(blueprint)
    network.mean[:, 0, 0], network.std[:, 0, 0] = examples.mean, examples.std
    steps = recipe.epochs * math.ceil(len(examples) / recipe.batch_size)
    names = list(classes.names) if classes.names else None
    return Checkpoint(
        blueprint,
        geometry,
        names,
        job,
        0,
        steps,
        network.state_dict(),
        {},
        examples.hashes.unique(),
    )


def _batches(
    examples: Examples, recipe: Recipe, first: int, team: Team, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """This rank's part of each step from `first` on. An epoch's number decides its draws."""
    pixels, per_epoch = examples.pixels, math.ceil(len(examples) / recipe.batch_size)
    if len(examples) // per_epoch < SMALLEST_SHARE * team.size:
        raise ValueError(f"a batch needs at least {SMALLEST_SHARE * team.size} images")
    if device.type == "cuda" and 4 * pixels.numel() < torch.cuda.mem_get_info(device)[0]:
        pixels = pixels.to(device)
    for epoch in range(first // per_epoch, recipe.epochs):
        seed = np.random.SeedSequence([recipe.seed, epoch]).generate_state(1)[0]
        generator = torch.Generator().manual_seed(int(seed))
        order = torch.randperm(len(examples), generator=generator)
        moves, labels = draw_moves(len(order), generator, flip=recipe.flip), examples.labels[order]
        columns = order.to(pixels.device), moves.to(device), labels.to(device)
        # Batches of nearly one size leave no small last one.
        steps = list(zip(*(column.tensor_split(per_epoch) for column in columns), strict=True))
        for step in steps[max(0, first - epoch * per_epoch) :]:
            rows, own_moves, own_labels = (part[team.rank :: team.size] for part in step)
            yield augmented(pixels[rows].to(device), own_moves), own_labels


def _optimiser(
    weights: dict[str, nn.Parameter], recipe: Recipe, stored: dict[str, Tensor]
) -> torch.optim.Optimizer:
    kind = (
        partial(torch.optim.SGD, momentum=MOMENTUM)
        if recipe.optimiser == "sgd"
        else torch.optim.AdamW
    )
    optimiser = kind(weights.values(), weight_decay=recipe.weight_decay, fused=True)
    for key, value in stored.items():
        name, _, part = key.rpartition(".")
        # The fused step needs state in its weight's own memory layout.
        like = torch.empty_like(weights[name] if value.ndim else value, device=weights[name].device)
        optimiser.state[weights[name]][part] = like.copy_(value)
    return optimiser


@torch.inference_mode(False)
@torch.enable_grad()
def train_network(
    examples: Examples, recipe: Recipe, path: Path, device: torch.device, team: Team = ALONE
) -> None:
    """Train to the end of the recipe, starting from the checkpoint at `path` if there is one."""
    start = _starting_point(examples, recipe, path)
    # No rank may write before all have read.
    team.gather(None)
    if start.step == start.steps:
        return
    network = start.network().to(device).to(memory_format=torch.channels_last)
    weights = dict(network.named_parameters())
    optimiser = _optimiser(weights, recipe, start.optimiser)
    trained: nn.Module = DistributedDataParallel(network) if team.size > 1 else network
    radius = radius_in_pixels(recipe.radius, recipe.space, examples.std)
    eps = radius / math.sqrt(math.prod(examples.geometry.shape))
    low_precision = recipe.mixed_precision and has_bfloat16(device)

    def save(step: int) -> None:
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise ValueError(f"training diverged by step {step:,}; lower the learning rate")
        parts = {f"{n}.{k}": v for n, w in weights.items() for k, v in optimiser.state[w].items()}
        state = replace(start, step=step, weights=network.state_dict())
        replace(state, optimiser=parts if step < start.steps else {}).save(path)

    saved_at = time.monotonic()
    with (
        progress("Training", start.steps - start.step) as advance,
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
    ):
        batches = _batches(examples, recipe, start.step, team, device)
        for step, (images, labels) in enumerate(batches, start.step + 1):
            # Inside a caller's own autocast block, cached casts would outlive the weights' update.
            with torch.autocast(device.type, torch.bfloat16, low_precision, cache_enabled=False):
                if recipe.regime == "al":
                    images = half_attacked(network, images, labels, eps)
                loss = losses(recipe.regime, trained(images), labels).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.param_groups[0]["lr"] = recipe.rate_at((step - 0.5) / start.steps)
            optimiser.step()
            advance(1)
            if team.leads and (
                step == start.steps or time.monotonic() - saved_at >= SAVE_EVERY_SECONDS
            ):
                save(step)
                saved_at = time.monotonic()
    team.gather(None)
