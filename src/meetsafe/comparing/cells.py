"""The stored results of one model, and stages of work that processes share."""

import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from meetsafe.attacks.base import Attack, AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.auditing.runs import Cell, Run
from meetsafe.comparing.entrants import source_digest
from meetsafe.data.images import ImageSet
from meetsafe.data.sources import ArraySource
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.support.feedback import no_display, progress, progress_display
from meetsafe.support.storage import tensor_digest
from meetsafe.team import Team

TIMED_IMAGES, TIMED_ROUNDS = 128, 3

Unit = TypeVar("Unit")
Done = TypeVar("Done")


class Method(NamedTuple):
    """An attack with its budget."""

    attack: Attack
    budget: Budget

    def settings(self) -> dict[str, Any]:
        return {"method": repr(self), "attack source": source_digest(type(self.attack))}


class ModelCells:
    """The results for one model. Each is computed once, and stored as a cell.

    Args:
        run: The store of cells, with the processes that share the work.
        classifier: The model.
        data: Whole numbers that identify the images and labels, so that a change reruns the cells.
        exact: Whether to run the model itself, and never a faster copy.
    """

    def __init__(
        self, run: Run, classifier: Classifier, data: Sequence[Tensor], *, exact: bool = False
    ) -> None:
        self.run, self.classifier, self.exact = run, classifier, exact
        model = classifier.model
        self.identity: dict[str, Any] = {
            "model": [fingerprint(model.module), model.mean, model.std],
            "data": [tensor_digest(part).hex() for part in data],
            "search": [exact, classifier.batch_size],
        }

    def cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        return self.run.cell({**self.identity, **settings}, compute)

    def images(self, pixels: Tensor) -> ImageSet:
        return self.classifier.images(ArraySource(pixels, pixels.shape[1]))

    def attack(
        self,
        method: Method,
        clean: Tensor,
        goal: Goal,
        seed: int,
        objective: Objective | None = None,
    ) -> AttackResult:
        """Attack the bare model. With an `objective`, attack that one, and know any key of it."""
        target, informed = objective or Unguarded(self.classifier), objective is not None
        given = method.attack, target, self.images(clean), goal, method.budget, seed
        return Campaign(*given, exact=self.exact, key_known=informed).run("cpu")


def stage(
    title: str, work: Callable[[Unit], Done], units: Sequence[Unit], team: Team
) -> dict[Unit, Done]:
    """Do `work` on each unit, under one progress bar. The team's ranks share the units."""
    with progress(title, len(units)) as advance:

        def quietly(unit: Unit) -> Done:
            display = progress_display.set(no_display)
            try:
                return work(unit)
            finally:
                progress_display.reset(display)
                advance(team.size)

        return dict(zip(units, team.share(quietly, units), strict=True))


def seconds(work: Callable[[], object]) -> float:
    """Time the fastest of a few runs."""
    return min(timeit.repeat(work, number=1, repeat=TIMED_ROUNDS))
