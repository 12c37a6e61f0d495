"""Where a job starts: from its own checkpoint, from a trained model, or from nothing."""

import copy
import math
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from meetsafe.bayes.conversion import SPREAD, convert
from meetsafe.bayes.layers import bayesian_layers
from meetsafe.classifier import Classifier
from meetsafe.classifier.identity import fingerprint
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.checkpoints import KIND, Checkpoint
from meetsafe.models.model import Model
from meetsafe.randomness import seeded
from meetsafe.storage import check_replaceable, tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.recipe import Recipe


def starting_point(
    examples: Examples, recipe: Recipe, path: Path, base: Classifier | None
) -> tuple[Checkpoint, nn.Module]:
    """The checkpoint of this very job, or a new one. Any other file at the path is kept safe."""
    data = tensor_digest(torch.stack([examples.hashes, examples.labels])).hex()
    job = {"recipe": asdict(recipe), "data": data, "base": base and fingerprint(base.module)}
    if path.exists():
        check_replaceable(path, KIND)
        if (stored := Checkpoint.load(path)).job != job:
            raise ValueError(
                f"{path}: was trained with other settings or data; choose another name"
            )
        return stored, stored.network(None if base is None else copy.deepcopy(base.module))
    model = _untrained(examples, recipe) if base is None else base.model
    network = _with_bayesian_layers(model.module, recipe, None if base is None else SPREAD)
    earlier = [] if model.trained_on is None else [model.trained_on]
    start = Checkpoint(
        blueprint=model.blueprint,
        hub_name=model.hub_name,
        bayesian={
            name: [layer.posterior.name, layer.posterior.prior]
            for name, layer in bayesian_layers(network).items()
        },
        geometry=examples.geometry,
        mean=list(model.mean or ()) or None,
        std=list(model.std or ()) or None,
        class_names=list(examples.classes.names or ()) or None,
        job=job,
        step=0,
        steps=recipe.epochs * math.ceil(len(examples) / recipe.batch_size),
        weights={},
        optimiser={},
        trained_on=torch.cat([examples.hashes, *earlier]).unique(),
    )
    return start, network


def _untrained(examples: Examples, recipe: Recipe) -> Model:
    sizes = examples.geometry.channels, examples.classes.count
    blueprint = Blueprint(recipe.architecture, recipe.width, *sizes, recipe.regime == "rce")
    with seeded(recipe.seed):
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
