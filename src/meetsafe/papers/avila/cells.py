"""One model's units of work: each is computed once and stored."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Unguarded
from meetsafe.auditing.runs import Cell
from meetsafe.data.images import ImageSet
from meetsafe.data.sources import ArraySource
from meetsafe.detection.bayes import bayes
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.bayes_distance import CONV, EARLY, BayesDistance
from meetsafe.detection.signals.margin import LowMargin
from meetsafe.detection.signals.passes import NONE, OWN
from meetsafe.models.classifier.identity import fingerprint
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.papers.avila.scales import DETERMINISTIC, Setup
from meetsafe.papers.avila.subjects import Subjects, floats

# By the paper's names. "Early" is ours.
FEATURES = {"Logits": LOGITS, "Conv": CONV, "Early": EARLY}
DISTANCES = {"E": "energy", "W": "wasserstein"}
MARGIN = "margin"
CLEAN, HELD_OUT = "clean", "held out"
PICTURED_CLASS, PICTURED_EPS, PICTURED_IMAGES = 3, 0.1, 32
TIMED_IMAGES, TIMED_ROUNDS = 128, 3


class Cells:
    """Half of the reference fold gives the references, and the other half the thresholds."""

    def __init__(self, subjects: Subjects, setup: Setup) -> None:
        self.subjects, self.setup, self.scale = subjects, setup, subjects.scale
        self.classifier, folds = subjects.open(setup), subjects.folds(setup.data)
        self.references, self.held_out = floats(folds.reference).tensor_split(2)
        self.clean, self.labels = floats(folds.evaluation), folds.evaluation.labels
        self.identity = {
            "model": fingerprint(self.classifier.module),
            "data": subjects.digest(setup.data),
        }

    def measurements(self) -> dict[str, Cell]:
        """For the held-out images, the clean ones and each attack's successes: every distance."""
        passes = {"passes": self.scale.passes, "features": FEATURES}
        found = {
            name: self._cell(passes | {"measured": name}, partial(self._measure, images))
            for name, images in [(HELD_OUT, self.held_out), (CLEAN, self.clean)]
        }
        correct = found[CLEAN]["logits"].argmax(1) == self.labels
        rows = correct.nonzero()[: self.scale.attacked, 0]
        for name, (attack, budget) in self.scale.attacks.items():
            targeted = self.scale.targeted and name.startswith("PGD")
            settings = {name: asdict(attack), "count": len(rows), "targeted": targeted}
            made = self._cell(settings, partial(self._attack, attack, budget, rows, targeted))
            found[name] = self._cell(passes | settings, partial(self._measure, made["images"]))
        found[CLEAN] |= {"correct": correct, "attacked": rows}
        return found

    def densities(self) -> Cell:
        """One class's reduced logits: its references, clean images, and attacks aimed at it."""
        attack, budget = self.scale.pgd(PICTURED_EPS)
        settings = {"densities": asdict(attack), "passes": self.scale.passes}
        return self._cell(settings, partial(self._densities, attack, budget))

    def cost(self) -> Cell:
        """The time to classify and measure a batch, over the deterministic network's bare pass."""
        settings = {"timed": self.classifier.device.type, "passes": self.scale.passes}
        return self._cell(settings, self._time)

    def _cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        return self.subjects.run.cell({**self.identity, **settings}, compute)

    def _images(self, pixels: Tensor) -> ImageSet:
        return self.classifier.images(ArraySource(pixels, 1))

    @cached_property
    def _signal(self) -> BayesDistance:
        layers = NONE if self.setup.variant == DETERMINISTIC else OWN
        signal = bayes(list(FEATURES.values()), layers, passes=self.scale.passes).signals[0]
        assert isinstance(signal, BayesDistance)
        signal.fit(FittingSet(self.classifier, self._images(self.references), torch.Generator()))
        return signal

    def _measure(self, images: Tensor, seed: int) -> Cell:
        classifier, signal, parts = self.classifier, self._signal, []
        for batch in (
            images.to(classifier.device).split(classifier.batch_size) if len(images) else ()
        ):
            trace = classifier.trace(batch, signal.layers)
            part = {"logits": trace.logits, MARGIN: LowMargin()(batch, trace, classifier)[:, 0]}
            drawn = signal.read(batch, trace, classifier)
            for name, references, features in zip(FEATURES, signal.per_feature, drawn, strict=True):
                for letter, distance in DISTANCES.items():
                    part[f"{name} {letter}"] = references(features, trace.label, distance, "mean")
            parts.append(part)
        return {key: torch.cat([part[key] for part in parts]).cpu() for key in (parts or [{}])[0]}

    def _fooling(
        self, attack: Attack, budget: Budget, rows: Tensor, targets: Tensor | None, seed: int
    ) -> Tensor:
        bare, images = Unguarded(self.classifier), self._images(self.clean[rows])
        campaign = Campaign(attack, bare, images, Goal(self.labels[rows], targets), budget, seed)
        result = campaign.run("cpu")
        return result.images[result.success]

    def _attack(
        self, attack: Attack, budget: Budget, rows: Tensor, targeted: bool, seed: int
    ) -> Cell:
        classes, generator = self.classifier.classes.count, torch.Generator().manual_seed(seed)
        others = self.labels[rows] + torch.randint(1, classes, rows.shape, generator=generator)
        targets = others % classes if targeted else None
        return {"images": self._fooling(attack, budget, rows, targets, seed)}

    def _densities(self, attack: Attack, budget: Budget, seed: int) -> Cell:
        classifier, signal, references = self.classifier, self._signal, self._signal.per_feature[0]
        rows = (self.labels != PICTURED_CLASS).nonzero()[:PICTURED_IMAGES, 0]
        attacked = self._fooling(attack, budget, rows, torch.full_like(rows, PICTURED_CLASS), seed)
        group = references.groups[PICTURED_CLASS]
        found = {"Reference": references.vectors[group, : references.counts[group]].flatten()}
        own = self.clean[self.labels == PICTURED_CLASS][:PICTURED_IMAGES]
        for name, images in [("Clean", own), ("Adversarial", attacked)]:
            if len(images := images.to(classifier.device)):
                drawn = signal.read(images, classifier.trace(images, signal.layers), classifier)[0]
                labels = group.new_full((len(images),), PICTURED_CLASS)
                found[name] = references.reduced(drawn, labels).flatten()
        return {name: values.cpu() for name, values in found.items()}

    def _time(self, seed: int) -> Cell:
        classifier, signal = self.classifier, self._signal
        bare = self.subjects.open(self.setup._replace(variant=DETERMINISTIC)).module
        batch = self.clean[:TIMED_IMAGES].to(classifier.device)
        guarded, alone = (
            min(timeit.repeat(run, number=1, repeat=TIMED_ROUNDS))
            for run in (
                lambda: signal(batch, classifier.trace(batch, signal.layers), classifier).cpu(),
                lambda: bare(batch).cpu(),
            )
        )
        return {"ratio": torch.tensor(guarded / alone)}
