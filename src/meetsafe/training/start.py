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
from meetsafe.models.checkpoints import KIND, Checkpoint
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.model import Model
from meetsafe.support.randomness import seeded
from meetsafe.support.storage import check_replaceable, tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.recipe import Recipe


def starting_point(
    examples: Examples, recipe: Recipe, path: Path, base: Classifier | None
) -> tuple[Checkpoint, nn.Module]:
    data = tensor_digest(torch.stack([examples.hashes, examples.labels])).hex()
    job = {"recipe": asdict(recipe), "data": data, "base": base and fingerprint(base.module)}
    if stored := resumed(path, job):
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


def resumed(path: Path, job: dict[str, Any]) -> Checkpoint | None:
    """The checkpoint of this very job, if there is one. Any other file at the path is kept safe."""
    if not path.exists():
        return None
    check_replaceable(path, KIND)
    if (stored := Checkpoint.load(path)).job != job:
        raise ValueError(f"{path}: was trained with other settings or data; choose another name")
    return stored


def first_checkpoint(
    model: Model, examples: Examples, job: dict[str, Any], steps: int
) -> Checkpoint:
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
