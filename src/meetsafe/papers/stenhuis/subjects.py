"""The trained models and the test images that every cell works on."""

from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.budget import Budget
from meetsafe.auditing.runs import Run
from meetsafe.data.distinct import Distinct
from meetsafe.data.images import ImageSet
from meetsafe.data.labels import find_labels
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource
from meetsafe.guard.split import unseen_by
from meetsafe.models import assets
from meetsafe.models.classifier import Classifier, wrap
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.ops.squeezers import to_bytes
from meetsafe.papers.stenhuis.scales import Scale, Setup
from meetsafe.support.storage import tensor_digest
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network
from meetsafe.training.recipe import Recipe, radius_in_pixels

STAND_IN_SIDE, STAND_IN_TRAINED = 12, 3000


def _stand_in(split: str) -> Labelled:
    """Colour images that need no download."""
    images, labels = assets.fashion_mnist()
    tints = 0.6 + 0.4 * torch.rand(len(images), 3, 1, 1, generator=torch.Generator().manual_seed(0))
    images = to_bytes(F.interpolate(images, STAND_IN_SIDE, mode="area") * tints)
    rows = slice(STAND_IN_TRAINED) if split == "train" else slice(STAND_IN_TRAINED, None)
    return Labelled(ArraySource(images[rows], 3), labels[rows].numpy())


@dataclass(frozen=True)
class Subject:
    """A trained model, with test images to fit on and others to evaluate on.

    `labels` has an entry for each row of the images' source.
    """

    setup: Setup
    recipe: Recipe
    classifier: Classifier
    fitting: ImageSet
    evaluated: ImageSet
    labels: Tensor
    data_digest: str

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What a cell's result depends on, apart from the cell's own settings."""
        model = fingerprint(self.classifier.module)
        return {"model": model, "data": self.data_digest, "fitted": len(self.fitting)}

    @property
    def budget(self) -> Budget:
        """The paper's l2 ball. Its attacks are not rounded to 8 bits."""
        std = self.classifier.module.get_buffer("std")
        return Budget("l2", radius_in_pixels(self.recipe.radius, self.recipe.space, std), False)

    @property
    def last_stage(self) -> str:
        return [name for name in self.classifier.description.layers if name.count(".") == 1][-1]


class Subjects:
    """Trains each model once, and opens it for whichever cell needs it."""

    def __init__(
        self, scale: Scale, run: Run, data_dir: Path, space: str, device: torch.device
    ) -> None:
        self.scale, self.run, self.space, self.device = scale, run, space, device
        self.data = cache(
            lambda name, split: (
                _stand_in(split) if scale.name == "smoke" else published(name, split, data_dir)
            )
        )
        self._examples = cache(lambda name: Examples.read(self.data(name, "train")))
        self.open = cache(self._open)

    def _path(self, setup: Setup) -> Path:
        recipe = asdict(self.scale.recipe(setup, self.space, self.run.seed))
        return self.run.path_for({"recipe": recipe, "data": setup.data, "scale": self.scale.name})

    def train(self, setup: Setup) -> None:
        recipe = self.scale.recipe(setup, self.space, self.run.seed)
        train_network(self._examples(setup.data), recipe, self._path(setup), self.device)

    def _open(self, setup: Setup) -> Subject:
        test, seed = self.data(setup.data, "test"), self.run.seed
        classifier, source = wrap(self._path(setup), test.source, seed=seed, device=self.device)
        labels = find_labels(source, test.labels, classifier.classes)
        if labels is None:
            raise ValueError(f"the test images of {setup.data} have no labels")
        # Shuffled, since MNIST's test set changes writers half way.
        unseen = unseen_by(Distinct.of(classifier.images(source), seed), [classifier])
        fitting, rest = unseen[: self.scale.fitted], unseen[self.scale.fitted :][: self.scale.clean]
        if len(rest) == 0:
            raise ValueError(f"{setup.data} needs more than {self.scale.fitted:,} test images")
        digest = tensor_digest(torch.cat([fitting.hashes, rest.hashes, labels.indices])).hex()
        recipe = self.scale.recipe(setup, self.space, seed)
        return Subject(
            setup, recipe, classifier, fitting.images, rest.images, labels.indices, digest
        )
