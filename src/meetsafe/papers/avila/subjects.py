"""The paper's three folds, and the models trained on the first."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from meetsafe.auditing.runs import Run
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource
from meetsafe.models import assets
from meetsafe.models.classifier import Classifier, wrap
from meetsafe.papers.avila.scales import DETERMINISTIC, Scale, Setup
from meetsafe.support.storage import tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network

# Of all images for training, and of the rest for reference.
SHARE = 0.8


@dataclass(frozen=True)
class Folds:
    training: Examples
    reference: Examples
    evaluation: Examples


def floats(examples: Examples) -> Tensor:
    return (examples.pixels.permute(0, 3, 1, 2) / 255).contiguous()


class Subjects:
    """Trains each model once, and opens it for whichever cell needs it."""

    def __init__(self, scale: Scale, run: Run, data_dir: Path, device: torch.device) -> None:
        self.scale, self.run, self.data_dir, self.device = scale, run, data_dir, device
        self.folds, self.open = cache(self._folds), cache(self._open)

    def digest(self, data: str) -> str:
        folds = vars(self.folds(data)).values()
        return tensor_digest(torch.cat([t for f in folds for t in (f.hashes, f.labels)])).hex()

    def train(self, setup: Setup) -> None:
        examples, base = self.folds(setup.data).training, None
        if self.scale.is_tuned(setup):
            base = self.open(setup._replace(variant=DETERMINISTIC))
            examples = examples[: self.scale.tuned]
        recipe = self.scale.recipe(setup, self.run.seed)
        train_network(examples, recipe, self._path(setup), self.device, base=base)

    def _path(self, setup: Setup) -> Path:
        recipes = [
            asdict(self.scale.recipe(each, self.run.seed))
            for each in (setup, setup._replace(variant=DETERMINISTIC))
        ]
        tuned = self.scale.tuned if self.scale.is_tuned(setup) else None
        data = tensor_digest(self.folds(setup.data).training.hashes).hex()
        return self.run.path_for({"recipes": recipes, "data": data, "tuned": tuned})

    def _open(self, setup: Setup) -> Classifier:
        images = floats(self.folds(setup.data).evaluation[:1])
        return wrap(self._path(setup), images, seed=self.run.seed, device=self.device)[0]

    def _folds(self, data: str) -> Folds:
        """The published splits are pooled and divided anew, as in the paper."""
        if self.scale.name == "smoke":
            images, labels = assets.fashion_mnist()
            splits = [Labelled(ArraySource(images, 1), labels.numpy())]
        else:
            splits = [published(data, split, self.data_dir) for split in ("train", "test")]
        parts = [Examples.read(split, self.scale.side) for split in splits]
        pixels, labels, hashes = (
            torch.cat([getattr(part, name) for part in parts])
            for name in ("pixels", "labels", "hashes")
        )
        pooled = replace(parts[0], pixels=pixels, labels=labels, hashes=hashes)
        # The paper does not normalise.
        pooled = replace(pooled, mean=torch.zeros(1), std=torch.ones(1))
        distinct = np.unique(hashes.numpy(), return_index=True)[1]
        pooled = pooled[
            torch.from_numpy(np.random.default_rng(self.run.seed).permutation(distinct))
        ]
        trained = round(SHARE * len(pooled))
        referred = trained + round(SHARE * (len(pooled) - trained))
        return Folds(
            pooled[:trained],
            pooled[trained:referred][: self.scale.reference],
            pooled[referred:][: self.scale.clean],
        )
