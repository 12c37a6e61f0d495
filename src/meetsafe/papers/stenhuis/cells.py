"""Training, attacking and judging one model. Any rank can compute any of these results."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.auditing.outcomes import dead_gradients
from meetsafe.auditing.runs import Cell
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.labels import find_labels
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.hidden_units import layer_utilities
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.file import Given, read_guard
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.objective import Guarded
from meetsafe.guard.scorer import Scorer
from meetsafe.guard.split import unseen_by
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.classifier import wrap
from meetsafe.ops.margins import margin
from meetsafe.ops.utility import unit_utility
from meetsafe.papers.base import ALARM_RATE, TIMED_IMAGES, ModelCells, Reproduction, seconds
from meetsafe.papers.stenhuis.methods import DetectorConfig, grey_box, source_digest
from meetsafe.papers.stenhuis.scales import Scale, Setup
from meetsafe.training.recipe import radius_in_pixels

CLEAN = "clean"
PROFILED_IMAGES, PROFILED_UNITS = 256, 500


def checkpoint(job: Reproduction[Scale], setup: Setup) -> Path:
    recipe = asdict(job.scale.recipe(setup, job.seed))
    return job.run.path_for({"recipe": recipe, "data": setup.data, "scale": job.scale.name})


def _settings(attack: Attack, budget: Budget, count: int | None) -> dict[str, Any]:
    settings = {"source": source_digest(type(attack)), "budget": asdict(budget), "count": count}
    return {type(attack).__name__: asdict(attack), **settings}


class Cells(ModelCells[Scale]):
    """Detectors are fitted on some of the test images, and evaluated on the others."""

    def __init__(self, job: Reproduction[Scale], setup: Setup) -> None:
        test, scale = job.data(setup.data, "test"), job.scale
        model, source = wrap(checkpoint(job, setup), test.source, seed=job.seed, device=job.device)
        if (labels := find_labels(source, test.labels, model.classes)) is None:
            raise ValueError(f"the test images of {setup.data} have no labels")
        # They are shuffled, because the writers of MNIST's test set change half way through.
        unseen = unseen_by(UniqueImages.of(model.images(source), job.seed), [model])
        fitting, rest = unseen[: scale.fitted], unseen[scale.fitted :][: scale.clean]
        if len(rest) == 0:
            raise ValueError(f"{setup.data} needs more than {scale.fitted:,} test images")
        super().__init__(job, model, [fitting.hashes, rest.hashes, labels.indices])
        self.identity["fitted"] = len(fitting)
        self.fitting, self.evaluated, self.goal = fitting.images, rest.images, Goal(labels.indices)
        self.last_stage = [name for name in model.description.layers if name.count(".") == 1][-1]
        # The paper's attacks are not rounded to 8 bits.
        radius, std = scale.recipe(setup, job.seed).radius, model.module.get_buffer("std")
        self.budget = Budget("l2", radius_in_pixels(radius, scale.space, std), quantised=False)

    def profile(self) -> Cell:
        """Return the model's own figures: Table 1's clean columns, layer utilities and Z-scores."""
        return self.cell({"cell": "model"}, self._profile)

    def attacks(self) -> dict[str, tuple[Attack, Budget]]:
        usual_margin = round(float(self.profile()["usual_margin"]), 2)
        return grey_box(self.scale, self.budget, self.classifier.geometry, usual_margin)

    def attacked(self, name: str) -> Tensor:
        method, count = self.attacks()[name], self.scale.attacked
        attack = partial(self.attack, method, self.evaluated[:count], self.goal)
        made = self.cell(_settings(*method, count), lambda seed: {"images": attack(seed).images})
        return made["images"]

    def scores(self, detector: DetectorConfig) -> dict[str, Cell]:
        """Return a detector's verdicts on the clean images and on each grey-box attack."""
        guard, own = cache(partial(self._guard, detector)), {"scores": detector.settings()}

        def judge(name: str, seed: int) -> Cell:
            return self._judge(guard(), None if name == CLEAN else self.attacked(name))

        settings = {CLEAN: own} | {
            name: own | _settings(*method, self.scale.attacked)
            for name, method in self.attacks().items()
        }
        return {name: self.cell(each, partial(judge, name)) for name, each in settings.items()}

    def white_box(self, detector: DetectorConfig) -> dict[str, Cell]:
        """Return a detector's verdicts on the attacks that are aimed at it."""
        guard, own = cache(partial(self._guard, detector)), {"against": detector.settings()}
        budget, count = self.budget, self.scale.white_box

        def evade(attack: Attack, seed: int) -> Cell:
            images, objective = self.evaluated[:count], Guarded(judge_of(guard()))
            result = self.attack((attack, budget), images, self.goal, seed, objective)
            return self._judge(guard(), result.images)

        attacks = {"cw-white": self.scale.white_cw, "adaptive": self.scale.adaptive}
        return {
            name: self.cell(own | _settings(attack, budget, count), partial(evade, attack))
            for name, attack in attacks.items()
        }

    def _guard(self, detector: DetectorConfig) -> Guard:
        path = self.job.run.path_for({**self.identity, "guard": detector.settings()})
        if not path.exists():
            scorer = Scorer(self.classifier, detector.build(self.last_stage))
            Guard(fit_guard(scorer, self.fitting, detector.name, ALARM_RATE)).save(path)
        return Guard(read_guard(path, Given(self.classifier.model)))

    def _judge(self, guard: Guard, attacked: Tensor | None) -> Cell:
        verdict = judge_of(guard).verdicts(self.evaluated) if attacked is None else guard(attacked)
        wrong = verdict.label != self.goal.labels[self.evaluated.rows][: len(verdict)]
        return {"score": verdict.score, "flagged": verdict.flagged, "wrong": wrong}

    def _profile(self, seed: int) -> Cell:
        classifier, stage = self.classifier, self.last_stage
        generator = torch.Generator().manual_seed(seed)
        fitting = FittingSet(classifier, self.fitting[:PROFILED_IMAGES], generator)
        margins = [margin(trace.logits, trace.label) for _, trace in fitting.traces(())]
        pair = fitting.paired(
            lambda x: classifier.trace(x, [stage]).features[stage].flatten(1).cpu()
        )
        pool = torch.randperm(pair[0].shape[1], generator=generator)[:PROFILED_UNITS]
        utility = unit_utility(pair[0][:, pool], pair[1][:, pool])
        ranked = pool[utility.isfinite()][utility[utility.isfinite()].argsort(descending=True)]
        units = torch.cat([ranked[:3], ranked[-3:]])
        spread, centre = torch.std_mean(pair[0][:, units], 0)
        utilities = layer_utilities(fitting, classifier.description.blocks)
        return {
            "usual_margin": torch.cat(margins).median().cpu(),
            "dead_gradients": dead_gradients(classifier, self.evaluated, self.goal.labels),
            "layer_utilities": torch.tensor(list(utilities.values())),
            "z_scores": (torch.stack(pair)[..., units] - centre) / spread,
        }


def timing(job: Reproduction[Scale], shape: tuple[int, int]) -> Cell:
    """Time a batch of images with these channels and this side, as the paper's Figure 2b does."""
    recipe, (channels, side) = next(iter(job.scale.recipes.values())), shape

    def measure(seed: int) -> Cell:
        # The network is not trained, because that would not change its speed.
        blueprint = Blueprint(recipe.architecture, recipe.width, channels, 10)
        network, generator = Network(blueprint), torch.Generator().manual_seed(seed)
        count = max(TIMED_IMAGES, job.scale.fitted // 8)
        images = torch.rand(count, channels, side, side, generator=generator)
        classifier, source = wrap(network.to(job.device).eval(), images)
        runners: dict[str, Callable[[Tensor], object]] = {"bare": lambda x: network(x).cpu()}
        for name in ("meetsafe", "default"):
            scorer = Scorer(classifier, DETECTORS.make(name))
            runners[name] = Guard(fit_guard(scorer, classifier.images(source), name, ALARM_RATE))
        batch = images[:TIMED_IMAGES].to(job.device)
        return {name: torch.tensor(seconds(partial(run, batch))) for name, run in runners.items()}

    settings = {"timed": shape, "scale": job.scale.name, "device": job.device.type}
    return job.run.cell(settings, measure)
