"""What both reproductions share: their scale, their data, and any models that the user trained."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from meetsafe.attacks.cw import CarliniWagner
from meetsafe.auditing.runs import Run
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource
from meetsafe.models import assets
from meetsafe.models.classifier import Classifier, wrap
from meetsafe.papers.report import OUTPUTS
from meetsafe.support.registry import check_choice
from meetsafe.support.storage import PathLike, check_replaceable
from meetsafe.team import Team

ALARM_RATE = 0.1
# The rows of the demo's images that stand in for each split at the smoke scale.
SPLITS = {"train": slice(3000), "test": slice(3000, None)}


class Trained(NamedTuple):
    """A model's name, and any file of weights to load into it."""

    model: PathLike
    weights: PathLike | None = None


# Trained models by the paper's data set, network, and training regime or Bayesian variant.
TrainedModels = Mapping[tuple[str, str, str], Trained]


def placed(
    given: Mapping[tuple[str, str], Trained],
    networks: Collection[tuple[str, str]],
    kinds: Collection[str],
) -> TrainedModels:
    """Find the paper's row for each model that is given by its DATA or DATA/NETWORK, and KIND."""
    rows = {f"{data}/{network}": (data, network) for data, network in networks}
    for data, network in networks:
        rows.setdefault(data, (data, network))
    for data, kind in given:
        check_choice("the DATA of --model", data, sorted(rows))
        check_choice("the KIND of --model", kind, kinds)
    found = {(*rows[data], kind): model for (data, kind), model in given.items()}
    if len(found) < len(given):
        raise ValueError("two models stand in for the same row of the paper; remove one --model")
    return found


@dataclass(frozen=True)
class BaseScale:
    """How much of a paper to run.

    Attributes:
        departures: How the measurements differ from the paper's.
        own_models: How the models differ, unless the user gives trained ones.
        fitted: How many images the detectors are fitted on. Here and below, None means all.
        clean: How many clean images they are tested on.
        attacked: How many of those each attack gets.
    """

    name: str
    departures: tuple[str, ...]
    _: KW_ONLY
    own_models: tuple[str, ...] = ()
    fitted: int | None = None
    clean: int | None = None
    attacked: int | None = None
    cw: CarliniWagner = field(default_factory=CarliniWagner)

    def stand_in(self, demo_images: Tensor) -> Tensor:
        """Return the images that the smoke scale uses in place of the paper's data sets."""
        return demo_images


Scale = TypeVar("Scale", bound=BaseScale)


@dataclass(eq=False)
class Reproduction(Generic[Scale]):
    """One run of a paper. It checks at once that its outputs may be written.

    If there are any `trained` models, only they are measured, and nothing is trained.
    """

    paper: str
    scale: Scale
    output: Path
    data_dir: Path
    device: torch.device
    seed: int
    team: Team
    trained: TrainedModels = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, kind in OUTPUTS.items():
            check_replaceable(self.output / name, kind)
        self.run = Run(self.output / "work", {"paper": self.paper}, self.seed, self.team)
        self.data: Callable[[str, str], Labelled] = cache(self._data)

    @property
    def splits(self) -> Sequence[str]:
        return ["test"] if self.trained else list(SPLITS)

    def download(self, names: Iterable[str]) -> None:
        """Fetch data sets on one rank, so that no other reads a half-written file."""
        for name in names if self.team.is_main else ():
            for split in self.splits:
                self.data(name, split)
        self.team.gather(None)

    def load(self, model: Trained, images: Any) -> Classifier:
        options: dict[str, Any] = {"weights": model.weights, "device": self.device}
        return wrap(model.model, images, seed=self.seed, **options)[0]

    def about(self, title: str, introduction: str, *more_departures: str) -> dict[str, Any]:
        """Return the fields at the top of the report and of results.json."""
        scale = self.scale
        # A report is passed around, and its reader has no need of the author's folders.
        given = [
            f"{' '.join(row)} is the model {' with '.join(Path(p).name for p in model if p)}."
            for row, model in self.trained.items()
        ]
        fitted, clean, attacked = (
            "all" if count is None else f"up to {count:,}"
            for count in (scale.fitted, scale.clean, scale.attacked)
        )
        counts = (
            f"Detectors are fitted on {fitted} images and tested on {clean} others. Each attack "
            f"on the bare model gets {attacked} of those."
        )
        departures = [*(given or scale.own_models), counts, *scale.departures, *more_departures]
        about = {"paper": title, "introduction": introduction, "scale": scale.name}
        return about | {"seed": self.seed, "departures": departures}

    def _data(self, name: str, split: str) -> Labelled:
        if self.scale.name != "smoke" or self.trained:
            return published(name, split, self.data_dir)
        images, labels = assets.fashion_mnist()
        images, labels = self.scale.stand_in(images)[SPLITS[split]], labels[SPLITS[split]]
        return Labelled(ArraySource(images, images.shape[1]), labels.numpy())
