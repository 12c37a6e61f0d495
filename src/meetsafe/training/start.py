"""Where a job starts: from its own checkpoint, from a trained model, or from nothing."""

import copy
import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from meetsafe.bayes.conversion import SPREAD, convert
from meetsafe.bayes.layers import bayesian_layers
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.checkpoints import Checkpoint
from meetsafe.models.classifier import Classifier
from meetsafe.models.model import Model
from meetsafe.support.randomness import seeded
from meetsafe.team import Team
from meetsafe.training.examples import Examples
from meetsafe.training.identity import job_identity, records_model, resumed, warn_unverified
from meetsafe.training.recipe import Recipe


def starting_point(
    examples: Examples, recipe: Recipe, path: Path, team: Team, base: Classifier | None
) -> tuple[Checkpoint, nn.Module]:
    """Return the checkpoint that a `train` job goes on from, and a network with its weights."""
    job = job_identity(
        torch.stack([examples.hashes, examples.labels]),
        examples.geometry,
        examples.classes,
        base,
        recipe=asdict(recipe),
        hub_name=base and base.model.hub_name,
        pixel_statistics=torch.cat([examples.mean, examples.std]).tolist(),
    )
    if stored := resumed(path, job, team):
        if not (stored.blueprint or stored.hub_name or records_model(stored)):
            warn_unverified(path, "code")
        return stored, stored.network(None if base is None else copy.deepcopy(base.module))
    if base is None:
        model = untrained(
            examples, recipe.architecture, recipe.width, recipe.seed, recipe.regime == "rce"
        )
    else:
        model = base.model
    network = _with_bayesian_layers(model.module, recipe, None if base is None else SPREAD)
    steps = recipe.epochs * math.ceil(len(examples) / recipe.batch_size)
    return first_checkpoint(replace(model, module=network), examples, job, steps), network


def first_checkpoint(
    model: Model, examples: Examples, job: dict[str, Any], steps: int
) -> Checkpoint:
    """Describe a job that has taken no step yet. The weights are left out."""
    earlier = [] if model.trained_on is None else [model.trained_on]
    return Checkpoint(
        blueprint=model.blueprint,
        hub_name=model.hub_name,
        bayesian={
            name: [layer.posterior.name, layer.posterior.prior]
            for name, layer in bayesian_layers(model.module).items()
        },
        geometry=examples.geometry,
        mean=list(model.mean or ()) or None,
        std=list(model.std or ()) or None,
        class_names=list(examples.classes.names or ()) or None,
        job=job,
        step=0,
        steps=steps,
        weights={},
        optimiser={},
        trained_on=torch.cat([examples.hashes, *earlier]).unique(),
    )


def untrained(
    examples: Examples, architecture: str, width: float, seed: int, reverse: bool = False
) -> Model:
    """Return a new network that normalises its input by the examples' mean and deviation."""
    sizes = examples.geometry.channels, examples.classes.count
    blueprint = Blueprint(architecture, width, *sizes, reverse)
    with seeded(seed):
        network = Network(blueprint)
    network.mean[:, 0, 0], network.std[:, 0, 0] = examples.mean, examples.std
    return Model(network, blueprint=blueprint)


def _with_bayesian_layers(module: nn.Module, recipe: Recipe, spread: float | None) -> nn.Module:
    if not recipe.bayesian:
        return copy.deepcopy(module)
    names = [name.strip() for name in recipe.bayesian.split(",")]
    return convert(
        module,
        names if len(names) > 1 else names[0],
        posterior=recipe.posterior,
        prior=recipe.prior,
        spread=spread,
        seed=recipe.seed,
    )
