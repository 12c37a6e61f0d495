"""What both reproductions share: the run and its stages, and the stored results of one model."""

import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.cw import CarliniWagner
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.data.published import Labelled, published
from meetsafe.data.sources import ArraySource
from meetsafe.models import assets
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.papers.report import OUTPUTS
from meetsafe.support.feedback import no_display, progress, progress_display
from meetsafe.support.storage import check_replaceable, tensor_digest
from meetsafe.team import ALONE, Team

ALARM_RATE = 0.1
TIMED_IMAGES, TIMED_ROUNDS = 128, 3
# The rows of the demo's images that stand in for each split at the smoke scale.
SPLITS = {"train": slice(3000), "test": slice(3000, None)}

Unit = TypeVar("Unit")
Done = TypeVar("Done")


@dataclass(frozen=True)
class BaseScale:
    """How much of a paper to run. `clean` and `attacked` count images, and None means all."""

    name: str
    departures: tuple[str, ...]
    _: KW_ONLY
    clean: int | None = None
    attacked: int | None = None
    cw: CarliniWagner = field(default_factory=CarliniWagner)

    def stand_in(self, demo_images: Tensor) -> Tensor:
        """Return the images that the smoke scale uses in place of the paper's data sets."""
        return demo_images


Scale = TypeVar("Scale", bound=BaseScale)


class Reproduction(Generic[Scale]):
    """One run of a paper. It checks at once that its outputs may be written."""

    def __init__(
        self,
        paper: str,
        scale: Scale,
        output: Path,
        data_dir: Path,
        device: torch.device,
        seed: int,
        team: Team,
    ) -> None:
        for name, kind in OUTPUTS.items():
            check_replaceable(output / name, kind)
        self.scale, self.data_dir, self.device, self.seed = scale, data_dir, device, seed
        self.run, self.data = Run(output / "work", {"paper": paper}, seed, team), cache(self._data)

    def download(self, names: Iterable[str]) -> None:
        """Fetch data sets on one rank, so that no other reads a half-written file."""
        for name in names if self.run.team.is_main else ():
            for split in SPLITS:
                self.data(name, split)
        self.run.team.gather(None)

    def stage(
        self, title: str, work: Callable[[Unit], Done], units: Sequence[Unit], alone: bool = False
    ) -> dict[Unit, Done]:
        """Do `work` on each unit, under one progress bar. Ranks share the units unless `alone`."""
        team = ALONE if alone else self.run.team
        with progress(title, len(units)) as advance:

            def quietly(unit: Unit) -> Done:
                display = progress_display.set(no_display)
                try:
                    return work(unit)
                finally:
                    progress_display.reset(display)
                    advance(team.size)

            return dict(zip(units, team.share(quietly, units), strict=True))

    def about(self, title: str, introduction: str, *more_departures: str) -> dict[str, Any]:
        """Return the fields at the top of the report and of results.json."""
        about = {"paper": title, "introduction": introduction, "scale": self.scale.name}
        return about | {"seed": self.seed, "departures": [*self.scale.departures, *more_departures]}

    def _data(self, name: str, split: str) -> Labelled:
        if self.scale.name != "smoke":
            return published(name, split, self.data_dir)
        images, labels = assets.fashion_mnist()
        images, labels = self.scale.stand_in(images)[SPLITS[split]], labels[SPLITS[split]]
        return Labelled(ArraySource(images, images.shape[1]), labels.numpy())


class ModelCells(Generic[Scale]):
    """The results for one trained model. Each is computed once, and stored as a cell.

    `data` identifies the images and labels, so that a change to them reruns the cells.
    """

    def __init__(
        self, job: Reproduction[Scale], classifier: Classifier, data: list[Tensor]
    ) -> None:
        self.job, self.scale, self.classifier = job, job.scale, classifier
        digest = tensor_digest(torch.cat(data)).hex()
        self.identity: dict[str, Any] = {"model": fingerprint(classifier.module), "data": digest}

    def cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        return self.job.run.cell({**self.identity, **settings}, compute)

    def attack(
        self,
        method: tuple[Attack, Budget],
        images: ImageSet,
        goal: Goal,
        seed: int,
        objective: Objective | None = None,
    ) -> AttackResult:
        """Attack the bare model, or the given objective."""
        objective = objective or Unguarded(self.classifier)
        return Campaign(method[0], objective, images, goal, method[1], seed).run("cpu")


def seconds(work: Callable[[], object]) -> float:
    """Time the fastest of a few runs."""
    return min(timeit.repeat(work, number=1, repeat=TIMED_ROUNDS))
