"""Attacking and measuring one model. Any rank can compute any of these results."""

from dataclasses import asdict
from functools import cached_property, partial
from statistics import median

import torch
from torch import Tensor

from meetsafe.attacks.losses import Goal
from meetsafe.auditing.runs import Cell
from meetsafe.bayes.layers import bayesian_layers, is_bayesian
from meetsafe.comparing.cells import TIMED_IMAGES, Method, ModelCells, seconds
from meetsafe.detection.bayes import bayes
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.signals.bayes_distance import CONV, EARLY, BayesDistance
from meetsafe.detection.signals.margin import LowMargin
from meetsafe.detection.signals.passes import NONE, OWN
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.papers.avila.models import Models
from meetsafe.papers.avila.scales import DETERMINISTIC, Setup

# The keys are the paper's names, except for "Early", which we add.
FEATURES = {"Logits": LOGITS, "Conv": CONV, "Early": EARLY}
DISTANCES = {"E": "energy", "W": "wasserstein"}
MARGIN = "margin"
CLEAN, HELD_OUT = "clean", "held out"
PICTURED_CLASS, PICTURED_EPS, PICTURED_IMAGES = 3, 0.1, 32


class Cells(ModelCells):
    """Half of the reference fold gives the references, and the other half the thresholds."""

    def __init__(self, models: Models, setup: Setup) -> None:
        data = [part for fold in models.folds for part in (fold.hashes, fold.labels)]
        super().__init__(models.job.run, models.load(setup), data)
        self.models, self.setup, self.scale = models, setup, models.scale
        if is_bayesian(self.classifier.module) == (setup.variant == DETERMINISTIC):
            having = "has" if setup.variant == DETERMINISTIC else "has no"
            raise ValueError(f"the model for {setup} {having} Bayesian layers; check its KIND")
        self.references, self.held_out = models.reference.tensor_split(2)
        self.clean, self.labels = models.clean, models.folds[2].labels

    def measurements(self) -> dict[str, Cell]:
        """Measure every distance on the held-out images, the clean ones and each attack's wins."""
        passes = {"passes": self.scale.passes, "features": FEATURES}
        found = {
            name: self.cell(passes | {"measured": name}, partial(self._measure, images))
            for name, images in [(HELD_OUT, self.held_out), (CLEAN, self.clean)]
        }
        correct = found[CLEAN]["logits"].argmax(1) == self.labels
        rows = correct.nonzero()[: self.scale.attacked, 0]
        for name, (attack, _) in self.scale.attacks.items():
            targeted = self.scale.targeted and name.startswith("PGD")
            settings = {name: asdict(attack), "count": len(rows), "targeted": targeted}
            made = self.cell(settings, partial(self._attack, name, rows, targeted))
            found[name] = self.cell(passes | settings, partial(self._measure, made["images"]))
        found[CLEAN] |= {"correct": correct, "attacked": rows}
        return found

    def densities(self) -> Cell:
        """Return the reduced logits of one class's references, its images and attacks on it."""
        attack = asdict(self.scale.pgd(PICTURED_EPS)[0])
        return self.cell({"densities": attack, "passes": self.scale.passes}, self._densities)

    def cost(self) -> Cell:
        """Time classifying and measuring a batch, in bare passes of the deterministic network."""
        settings = {"timed": self.classifier.device.type, "passes": self.scale.passes}
        return self.cell(settings, self._time)

    def deviation(self) -> float | None:
        """Return the deviations' size as a share of the weights', in the median Bayesian layer."""
        layers = bayesian_layers(self.classifier.module).values()
        shares = [float(e.posterior.deviations()[0].norm() / e.weight.norm()) for e in layers]
        return median(shares) if shares else None

    @cached_property
    def _signal(self) -> BayesDistance:
        layers = NONE if self.setup.variant == DETERMINISTIC else OWN
        signal = bayes(list(FEATURES.values()), layers, passes=self.scale.passes).signals[0]
        assert isinstance(signal, BayesDistance)
        signal.fit(FittingSet(self.classifier, self.images(self.references), torch.Generator()))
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

    def _successes(self, method: Method, rows: Tensor, targets: Tensor | None, seed: int) -> Tensor:
        result = self.attack(method, self.clean[rows], Goal(self.labels[rows], targets), seed)
        return result.images[result.success]

    def _attack(self, name: str, rows: Tensor, targeted: bool, seed: int) -> Cell:
        classes, generator = self.classifier.classes.count, torch.Generator().manual_seed(seed)
        others = self.labels[rows] + torch.randint(1, classes, rows.shape, generator=generator)
        targets = others % classes if targeted else None
        return {"images": self._successes(self.scale.attacks[name], rows, targets, seed)}

    def _densities(self, seed: int) -> Cell:
        classifier, signal, references = self.classifier, self._signal, self._signal.per_feature[0]
        rows = (self.labels != PICTURED_CLASS).nonzero()[:PICTURED_IMAGES, 0]
        targets = torch.full_like(rows, PICTURED_CLASS)
        attacked = self._successes(self.scale.pgd(PICTURED_EPS), rows, targets, seed)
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
        bare = self.models.load(self.setup.deterministic)
        x = self.clean[:TIMED_IMAGES].to(classifier.device)
        guarded = seconds(lambda: signal(x, classifier.trace(x, signal.layers), classifier).cpu())
        return {"ratio": torch.tensor(guarded / seconds(lambda: bare(x).cpu()))}
