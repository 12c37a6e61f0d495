"""The resumable loop behind `train` and `harden`, and the way `train` sets it up."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from meetsafe.bayes.layers import bayesian_layers
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import Classifier
from meetsafe.support.feedback import progress
from meetsafe.support.randomness import seeded
from meetsafe.team import ALONE, Team
from meetsafe.training.batches import Batches, seed_from
from meetsafe.training.examples import PADDING, Examples
from meetsafe.training.recipe import Recipe, radius_in_pixels
from meetsafe.training.regimes import Loss, half_attacked
from meetsafe.training.start import starting_point
from meetsafe.training.trainer import Trainer

MOMENTUM = 0.9
SAVE_EVERY_SECONDS, QUICK_SAVE_SECONDS = 30.0, 0.2
# A run takes this many steps even if its deadline has passed.
FEWEST_STEPS = 20


def run_training(
    trainer: Trainer,
    start: Checkpoint,
    batches: Batches,
    path: Path,
    team: Team,
    steps: int,
    deadline: float | None = None,
) -> None:
    """Train on from a checkpoint until the last step or the deadline, saving on the way.

    Args:
        trainer: Its network must already hold the checkpoint's weights.
        start: The checkpoint to go on from. Those that are saved keep its description.
        batches: The data. Its seed also decides every draw within a step.
        path: Where the first rank saves.
        team: The processes that share each batch.
        steps: The step after which the run ends.
        deadline: A `time.monotonic` value at which the run ends sooner.

    Raises:
        ValueError: If the weights stop being finite. The last good checkpoint is kept.
    """
    done = done_at_start = trainer.restore(start)
    trainer.loss = team.synchronised(trainer.loss, may_skip_weights=start.blueprint is None)
    began = time.monotonic()
    save_at = began + SAVE_EVERY_SECONDS

    def done_after(step: int) -> float:
        if deadline is None:
            return step / steps
        used = (time.monotonic() - began) / max(deadline - began, 1e-9)
        by_time = min(done_at_start + (1 - done_at_start) * used, step / FEWEST_STEPS)
        # Every rank follows the first one's clock.
        return team.gather(min(1.0, max(by_time, step / steps)))[0]

    def save(step: int) -> None:
        if not trainer.is_finite():
            raise ValueError(f"training diverged by step {step:,}; lower the learning rate")
        weights, state = trainer.network.state_dict(), trainer.state(done) if done < 1 else {}
        expected = min(steps, math.ceil(step / done))
        replace(start, step=step, steps=expected, weights=weights, optimiser=state).save(path)

    title, ticks = ("Training", steps) if deadline is None else ("Training, in percent", 100)
    with progress(title, ticks - round(ticks * done)) as advance:
        stream = batches.stream(start.step, team, trainer.device)
        for step, (images, labels) in enumerate(stream, start.step + 1):
            # Each step has its own seed, so that a resumed run makes the same draws.
            with seeded(seed_from(batches.seed, step, team.rank + 1), trainer.device):
                trainer.step(images, labels, done)
                trainer.after_step(images, labels, step, done)
            before, done = done, done_after(step)
            advance(round(ticks * done) - round(ticks * before))
            if team.is_main and (done == 1 or (now := time.monotonic()) >= save_at):
                save(step)
                if done < 1:
                    # A large checkpoint is saved less often, so that saving stays a small cost.
                    slowness = max(1, (time.monotonic() - now) / QUICK_SAVE_SECONDS)
                    save_at = now + SAVE_EVERY_SECONDS * slowness
            if done == 1:
                break
    team.gather(None)


class Logits(nn.Module):
    """A copy of a trained model, with the same preprocessing and outputs as its classifier."""

    def __init__(self, base: Classifier, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.classifier = replace(base, model=replace(base.model, module=network))

    def forward(self, images: Tensor) -> Tensor:
        # Not every model takes channels-last input.
        return self.classifier.forward(images.contiguous())


class RecipeTrainer(Trainer):
    """Follows a `Recipe` for a fixed number of steps. `logits` is the network or its `Logits`."""

    def __init__(
        self, network: nn.Module, logits: nn.Module, recipe: Recipe, examples: Examples, steps: int
    ) -> None:
        loss, optimiser = Loss(logits, recipe.regime, len(examples)), _optimiser(network, recipe)
        super().__init__(network, loss, [optimiser], recipe.mixed_precision)
        self.logits, self.recipe, self.steps = logits, recipe, steps
        radius = radius_in_pixels(recipe.radius, recipe.space, examples.std)
        self.eps = radius / math.sqrt(math.prod(examples.geometry.shape))

    def rate(self, done: float) -> float:
        # The schedule is read at the middle of the step.
        return self.recipe.rate_at(done + 0.5 / self.steps) / self.recipe.learning_rate

    def inputs(self, images: Tensor, labels: Tensor, done: float) -> tuple[Tensor, Tensor]:
        if self.recipe.regime == "al":
            images = half_attacked(self.logits, images, labels, self.eps)
        return images, labels


def _optimiser(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups = defaultdict(list)
    # The prior takes the place of weight decay.
    with_prior = {w for layer in bayesian_layers(network).values() for w in layer.parameters()}
    for name, weight in network.named_parameters():
        speed = recipe.deviation_speed if weight in with_prior and name.endswith("_rho") else 1.0
        decay = 0.0 if weight in with_prior else recipe.weight_decay
        groups[speed * recipe.learning_rate, decay].append(weight)
    sgd = partial(torch.optim.SGD, momentum=MOMENTUM)
    return (sgd if recipe.optimiser == "sgd" else torch.optim.AdamW)(
        [{"params": own, "lr": lr, "weight_decay": decay} for (lr, decay), own in groups.items()],
        fused=True,
    )


@contextmanager
def _deterministic_cudnn() -> Iterator[None]:
    # `cudnn.flags` would turn TF32 back on, and it raises once `fp32_precision` has been set.
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@torch.inference_mode(False)
@_deterministic_cudnn()
def train_network(
    examples: Examples,
    recipe: Recipe,
    path: Path,
    device: torch.device,
    team: Team = ALONE,
    base: Classifier | None = None,
) -> None:
    """Train a new network, or a copy of `base`, and write its checkpoint to `path`.

    An interrupted run of the same job resumes, and ends with the same weights as an unbroken one.

    Raises:
        ValueError: If `path` holds anything but this job's checkpoint, or training diverges.
    """
    start, network = starting_point(examples, recipe, path, team, base)
    if start.step == start.steps:
        return
    logits = network.to(device).train().requires_grad_()
    if start.blueprint is not None:
        network.to(memory_format=torch.channels_last)
    if base is not None and (start.blueprint is None or start.mean or start.std):
        logits = Logits(base, network)
    trainer = RecipeTrainer(network, logits, recipe, examples, start.steps)
    batches = Batches(examples, recipe.batch_size, recipe.flip, PADDING * recipe.crop, recipe.seed)
    run_training(trainer, start, batches, path, team, start.steps)
