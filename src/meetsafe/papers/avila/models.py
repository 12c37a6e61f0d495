"""The paper's three folds of a data set, and the models that are trained on the first."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meetsafe.models.classifier import Classifier
from meetsafe.ops.squeezers import from_levels
from meetsafe.papers.avila.scales import Scale, Setup
from meetsafe.papers.base import Reproduction, Trained
from meetsafe.support.storage import tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network

# This share of all images is for training, and the same share of the rest is the reference fold.
SHARE = 0.8
FEWEST_IMAGES = 100


class Models:
    """The models of one data set. Its splits are pooled and divided again, as in the paper.

    Models that the user trained have seen the training split, so only the test split is used then.
    """

    def __init__(self, job: Reproduction[Scale], data: str) -> None:
        self.job, self.scale = job, job.scale
        source = job.data(data, "test").source
        self.given = {
            r: job.load(model, source) for r, model in job.trained.items() if r[0] == data
        }
        if len(shapes := {model.geometry.shape for model in self.given.values()}) > 1:
            raise ValueError(f"the models for {data} must all take images of one size")
        side = shapes.pop()[1:] if shapes else self.scale.side
        parts = [Examples.read(job.data(data, split), side) for split in job.splits]
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts])
            for name in ("pixels", "labels", "hashes")
        }
        # The paper does not normalise its images.
        pooled = replace(parts[0], **joined, mean=torch.zeros(1), std=torch.ones(1))
        distinct = np.unique(pooled.hashes.numpy(), return_index=True)[1]
        pooled = pooled[torch.from_numpy(np.random.default_rng(job.seed).permutation(distinct))]
        for model in self.given.values():
            if (seen := model.model.trained_on) is not None:
                pooled = pooled[~torch.isin(pooled.hashes, seen)]
        if len(pooled) < FEWEST_IMAGES:
            raise ValueError(f"{data} needs {FEWEST_IMAGES} test images that no model trained on")
        trained = 0 if self.given else round(SHARE * len(pooled))
        referred = trained + round(SHARE * (len(pooled) - trained))
        reference = pooled[trained:referred][: self.scale.fitted]
        self.folds = pooled[:trained], reference, pooled[referred:][: self.scale.clean]
        self.reference, self.clean = (
            from_levels(fold.pixels.permute(0, 3, 1, 2)).contiguous() for fold in self.folds[1:]
        )

    def train(self, setup: Setup) -> None:
        examples, base = self.folds[0], None
        if self.scale.is_tuned(setup):
            examples, base = examples[: self.scale.tuned], self.load(setup.deterministic)
        recipe = self.scale.recipe(setup, self.job.seed)
        train_network(examples, recipe, self._checkpoint(setup), self.job.device, base=base)

    def load(self, setup: Setup) -> Classifier:
        return self.given.get(setup) or self.job.load(
            Trained(self._checkpoint(setup)), self.clean[:1]
        )

    def _checkpoint(self, setup: Setup) -> Path:
        seed = self.job.seed
        recipes = [asdict(self.scale.recipe(each, seed)) for each in (setup, setup.deterministic)]
        tuned = self.scale.tuned if self.scale.is_tuned(setup) else None
        data = tensor_digest(self.folds[0].hashes).hex()
        return self.job.run.path_for({"recipes": recipes, "data": data, "tuned": tuned})
