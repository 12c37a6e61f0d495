"""Several detectors on one model and the same images. `compare` and `reproduce` both use this."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from meetsafe.attacks.losses import Goal
from meetsafe.auditing.runs import Cell, Run, joined
from meetsafe.comparing.cells import TIMED_IMAGES, Method, ModelCells, seconds, stage
from meetsafe.comparing.entrants import Entrant
from meetsafe.comparing.passes import SharedClassifier
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.images import ImageSet
from meetsafe.data.sources import ArraySource
from meetsafe.detection.registry import DETECTORS
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.judge import Judge
from meetsafe.guard.objective import Guarded
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier import Classifier
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.names import ModelLike
from meetsafe.sentinels.backbone import BackboneSentinel
from meetsafe.sentinels.base import Request
from meetsafe.support.feedback import first_line, warn
from meetsafe.support.storage import tensor_digest

CLEAN = "clean"
# A set of files is decoded once if it has at most this many pixel values, which take 1 GB.
MAX_KEPT_VALUES = 2**28

Done = TypeVar("Done")
# For the clean images and for each attack: every image's `score`, whether it is `flagged`, and
# whether its label is `wrong`. If some classes are harmless, only an attack into one is wrong.
Verdicts = dict[str, Cell]


@dataclass(frozen=True)
class Data:
    """The images that detectors are fitted on, and those that they are tested on, with labels."""

    fitting: UniqueImages
    tested: UniqueImages
    labels: Tensor


class Contest(ModelCells):
    """Fits, judges and attacks detectors, which share the attacked images and the model's passes.

    Images are named by their row among the tested ones. A detector is fitted only when a cell that
    needs it is missing, and is then the guard that `meetsafe.fit` would give.

    Attributes:
        failures: The error of each detector that has failed. It takes no part in later stages.
    """

    classifier: SharedClassifier

    def __init__(
        self,
        run: Run,
        classifier: Classifier,
        data: Data,
        entrants: Sequence[Entrant],
        rate: float,
        *,
        harmless: tuple[int, ...] = (),
        backbone: ModelLike | None = None,
        exact: bool = False,
    ) -> None:
        hashes = data.fitting.hashes, data.tested.hashes, data.labels
        super().__init__(run, SharedClassifier.of(classifier), hashes, exact=exact)
        self.data, self.rate, self.backbone = data, rate, backbone
        self.goal, self.identity["harmless"] = Goal(data.labels, allowed=harmless), harmless
        self.entrants = {entrant.name: entrant for entrant in entrants}
        self.failures: dict[str, str] = {}
        self._judges: dict[str, Judge] = {}

    def each(
        self, title: str, work: Callable[[str], Done], among: Collection[str] | None = None
    ) -> dict[str, Done]:
        """Do `work` on each detector's name, and note the error of any that fails."""

        def attempt(name: str) -> list[Done] | str:
            if name in self.failures or (among is not None and name not in among):
                return []
            try:
                return [work(name)]
            except Exception as error:  # A plugin can raise anything.
                kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
                return kind + first_line(error)

        # Every stage lists all the detectors, so that each stays with the rank that fitted it.
        done = stage(title, attempt, list(self.entrants), self.run.team)
        for name, error in done.items():
            if isinstance(error, str):
                warn(f"the detector {name} failed: {error}")
                self.failures[name] = error
        return {name: found[0] for name, found in done.items() if found and type(found) is list}

    def predicted(self) -> Tensor:
        """Return the model's label for each tested image."""

        def predict(seed: int) -> Cell:
            with self.classifier.memory.sharing():
                return {"label": self.classifier.predict(self._tested)}

        return self.cell({"cell": "predictions"}, predict)["label"]

    def clean(self, rows: Tensor) -> Tensor:
        return torch.cat(list(self._tested[rows.numpy()]))

    def attacked(self, methods: Mapping[str, Method], rows: Tensor) -> dict[str, Cell]:
        """Attack the bare model. Return each attack's `images`, and whether each `fooled` it."""
        clean, goal = self.clean(rows), self.goal[rows]

        def attack(method: Method, seed: int) -> Cell:
            result = self.attack(method, clean, goal, seed)
            return {"images": result.images, "fooled": result.success}

        def stored(name: str) -> Cell:
            settings = methods[name].settings() | {"rows": tensor_digest(rows).hex()}
            return self.cell(settings, partial(attack, methods[name]))

        return stage("Attacking the model", stored, list(methods), self.run.team)

    def verdicts(self, attacked: Mapping[str, Cell], rows: Tensor) -> dict[str, Verdicts]:
        """Return each detector's verdicts on all clean images, and on what `attacked` gave."""

        def on_clean(name: str, seed: int) -> Cell:
            found = self.judge(name).verdicts(self._tested)
            wrong = found.label != self.data.labels
            return {"score": found.score, "flagged": found.flagged, "wrong": wrong}

        def judge_all(name: str) -> Verdicts:
            with self.classifier.memory.sharing():
                clean = self.cell(self._settings(name), partial(on_clean, name))
                return {CLEAN: clean} | {
                    attack: self.judged(name, cell["images"], rows)
                    for attack, cell in attacked.items()
                }

        found = self.each("Fitting and judging", judge_all)
        self.classifier.memory.clear()
        if not found:
            errors = "; ".join(f"{name}: {error}" for name, error in self.failures.items())
            raise ValueError(f"no detector could be fitted. {errors}")
        return found

    def judged(self, name: str, images: Tensor, rows: Tensor) -> Cell:
        """Return a detector's verdicts on attacked copies of these rows."""
        settings = self._settings(name, images, rows)
        return self.cell(settings, lambda seed: self._verdict(name, images, rows))

    def evade(self, name: str, method: Method, rows: Tensor, *, keep_images: bool = True) -> Cell:
        """Attack one detector's guard. Return its verdicts, and the `images` if they are kept."""

        def attack(seed: int) -> Cell:
            given = self.clean(rows), self.goal[rows], seed, Guarded(self.judge(name))
            images = self.attack(method, *given).images
            return self._verdict(name, images, rows) | ({"images": images} if keep_images else {})

        return self.cell(self._settings(name, rows) | method.settings(), attack)

    def cost(self, name: str) -> Cell:
        """Return the seconds that an image takes in the `guard`, and in the `bare` model."""

        def measure(seed: int) -> Cell:
            batch = next(iter(self._tested[:TIMED_IMAGES])).to(self.classifier.device)
            judge = self.judge(name)
            guard = seconds(lambda: judge.verdict(batch))
            bare = seconds(lambda: self.classifier(batch).cpu())
            return {
                "guard": torch.tensor(guard / len(batch)),
                "bare": torch.tensor(bare / len(batch)),
            }

        return self.cell(self._settings(name) | {"timed": self.classifier.device.type}, measure)

    def judge(self, name: str) -> Judge:
        """Return a detector's guard, which is fitted when it is first needed."""
        if name not in self._judges:
            entrant, images = self.entrants[name], self._fitting
            given = self.classifier, images.source, entrant.detector, self._backbone(name)
            sentinels = BackboneSentinel.build(Request(*given, harmless=self.goal.allowed))
            detector = DETECTORS.make(entrant.detector, **entrant.options)
            scorer = Scorer(self.classifier, detector, sentinels, self.goal.allowed)
            self._judges[name] = fit_guard(
                scorer, images, entrant.detector, self.rate, exact=self.exact
            )
        return self._judges[name]

    def _verdict(self, name: str, images: Tensor, rows: Tensor) -> Cell:
        size, parts = self.classifier.batch_size, []
        for batch, own in zip(images.split(size), rows.split(size), strict=True):
            found = self.judge(name).verdict(batch)
            wrong = self.goal[own].is_met(found.label, ~found.logits.isfinite().all(1))
            parts.append({"score": found.score, "flagged": found.flagged, "wrong": wrong})
        return joined(parts)

    def _backbone(self, name: str) -> ModelLike | None:
        """Only `default` gets a backbone, so that the papers' detectors stay as published."""
        return self.backbone if self.entrants[name].detector == "default" else None

    def _settings(self, name: str, *given: Tensor) -> dict[str, object]:
        backbone = self._backbone(name)
        return {
            "guard": [self.entrants[name].settings(), self.rate],
            "backbone": fingerprint(backbone) if isinstance(backbone, nn.Module) else str(backbone),
            "given": [tensor_digest(tensor).hex() for tensor in given],
        }

    @cached_property
    def _fitting(self) -> ImageSet:
        images = self.data.fitting.images
        # In the source's own order, the calibration batches are those that `fit` would make.
        return self._decoded(images[images.rows.argsort()])

    @cached_property
    def _tested(self) -> ImageSet:
        return self._decoded(self.data.tested.images)

    def _decoded(self, images: ImageSet) -> ImageSet:
        """Keep the pixels in memory if they fit, since every detector reads them several times."""
        values = len(images) * math.prod(images.geometry.shape)
        if isinstance(images.source, ArraySource) or values > MAX_KEPT_VALUES:
            return images
        return self.images(torch.cat(list(images)))
