"""The paper's three folds of a data set, and the models that are trained on the first."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meetsafe.models.classifier import Classifier, wrap
from meetsafe.ops.squeezers import from_levels
from meetsafe.papers.avila.scales import Scale, Setup
from meetsafe.papers.base import SPLITS, Reproduction
from meetsafe.support.storage import tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network

# This share of all images is for training, and the same share of the rest is the reference fold.
SHARE = 0.8


class Models:
    """The models of one data set. Its splits are pooled and divided again, as in the paper."""

    def __init__(self, job: Reproduction[Scale], data: str) -> None:
        self.job, self.scale = job, job.scale
        parts = [Examples.read(job.data(data, split), self.scale.side) for split in SPLITS]
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts])
            for name in ("pixels", "labels", "hashes")
        }
        # The paper does not normalise its images.
        pooled = replace(parts[0], **joined, mean=torch.zeros(1), std=torch.ones(1))
        distinct = np.unique(pooled.hashes.numpy(), return_index=True)[1]
        pooled = pooled[torch.from_numpy(np.random.default_rng(job.seed).permutation(distinct))]
        trained = round(SHARE * len(pooled))
        referred = trained + round(SHARE * (len(pooled) - trained))
        reference = pooled[trained:referred][: self.scale.reference]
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
        job = self.job
        return wrap(self._checkpoint(setup), self.clean[:1], seed=job.seed, device=job.device)[0]

    def _checkpoint(self, setup: Setup) -> Path:
        seed = self.job.seed
        recipes = [asdict(self.scale.recipe(each, seed)) for each in (setup, setup.deterministic)]
        tuned = self.scale.tuned if self.scale.is_tuned(setup) else None
        data = tensor_digest(self.folds[0].hashes).hex()
        return self.job.run.path_for({"recipes": recipes, "data": data, "tuned": tuned})
