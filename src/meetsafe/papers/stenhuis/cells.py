"""The units of work: each is computed once, stored, and can go to any rank."""

import timeit
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.auditing.outcomes import dead_gradients
from meetsafe.auditing.runs import Cell, Run
from meetsafe.detection.fitting_set import FittingSet
from meetsafe.detection.registry import DETECTORS
from meetsafe.detection.signals.hidden_units import layer_utilities
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.file import Given, read_guard
from meetsafe.guard.fitting import fit_guard
from meetsafe.guard.objective import Guarded
from meetsafe.guard.scorer import Scorer
from meetsafe.models.architectures import Blueprint, Network
from meetsafe.models.classifier import wrap
from meetsafe.ops.margins import margin
from meetsafe.ops.utility import unit_utility
from meetsafe.papers.stages import ALARM_RATE
from meetsafe.papers.stenhuis.entrants import Entrant, grey_box, source_digest
from meetsafe.papers.stenhuis.scales import Scale
from meetsafe.papers.stenhuis.subjects import Subject

CLEAN = "clean"
PROFILED_IMAGES, PROFILED_UNITS, TIMED_IMAGES, TIMED_ROUNDS = 256, 500, 128, 3


def _attack_settings(attack: Attack, budget: Budget, count: int | None) -> dict[str, Any]:
    source = source_digest(type(attack))
    return {
        type(attack).__name__: asdict(attack),
        "source": source,
        "budget": asdict(budget),
        "count": count,
    }


class Cells:
    """The cells of one model."""

    def __init__(self, subject: Subject, scale: Scale, run: Run) -> None:
        self.subject, self.classifier = subject, subject.classifier
        self.scale, self.run = scale, run

    def model(self) -> Cell:
        """The model's own figures: Table 1's clean columns, layer utilities and Z-scores."""
        return self._cell({"cell": "model"}, self._profile)

    def attacks(self) -> dict[str, tuple[Attack, Budget]]:
        return grey_box(self.subject, self.scale, round(float(self.model()["usual_margin"]), 2))

    def attacked(self, name: str) -> Tensor:
        attack, budget = self.attacks()[name]
        settings = _attack_settings(attack, budget, self.scale.attacked)
        bare = partial(
            self._attack, attack, budget, Unguarded(self.classifier), self.scale.attacked
        )
        return self._cell(settings, lambda seed: {"images": bare(seed)})["images"]

    def scores(self, entrant: Entrant) -> dict[str, Cell]:
        """A detector's verdicts on the clean images and on each grey-box attack."""
        guard = cache(partial(self._guard, entrant))
        found = {
            CLEAN: self._cell(
                {"scores": entrant.settings()}, lambda seed: self._judge(guard(), None)
            )
        }
        for name, (attack, budget) in self.attacks().items():
            settings = {
                "scores": entrant.settings(),
                **_attack_settings(attack, budget, self.scale.attacked),
            }
            found[name] = self._cell(settings, partial(self._judge_attack, guard, name))
        return found

    def white_box(self, entrant: Entrant) -> dict[str, Cell]:
        guard = cache(partial(self._guard, entrant))
        budget, count = self.subject.budget, self.scale.white_box

        def evade(attack: Attack, seed: int) -> Cell:
            return self._judge(
                guard(), self._attack(attack, budget, Guarded(judge_of(guard())), count, seed)
            )

        return {
            name: self._cell(
                {"against": entrant.settings(), **_attack_settings(attack, budget, count)},
                partial(evade, attack),
            )
            for name, attack in [
                ("cw-white", self.scale.white_cw),
                ("adaptive", self.scale.adaptive),
            ]
        }

    def _cell(self, settings: Mapping[str, Any], compute: Callable[[int], Cell]) -> Cell:
        return self.run.cell({**self.subject.identity, **settings}, compute)

    def _guard(self, entrant: Entrant) -> Guard:
        path = self.run.path_for({**self.subject.identity, "guard": entrant.settings()})
        if not path.exists():
            detector, images = entrant.build(self.subject), self.subject.fitting
            scorer = Scorer(self.classifier, detector)
            Guard(fit_guard(scorer, images, entrant.detector, ALARM_RATE)).save(path)
        return Guard(read_guard(path, Given(self.classifier.model)))

    def _attack(
        self, attack: Attack, budget: Budget, objective: Objective, count: int | None, seed: int
    ) -> Tensor:
        images, labels = self.subject.evaluated[:count], self.subject.labels
        campaign = Campaign(attack, objective, images, Goal(labels), budget, seed)
        return campaign.run("cpu").images

    def _judge_attack(self, guard: Callable[[], Guard], name: str, seed: int) -> Cell:
        return self._judge(guard(), self.attacked(name))

    def _judge(self, guard: Guard, attacked: Tensor | None) -> Cell:
        images = self.subject.evaluated
        verdict = judge_of(guard).verdicts(images) if attacked is None else guard(attacked)
        wrong = verdict.label != self.subject.labels[images.rows][: len(verdict)]
        return {"score": verdict.score, "flagged": verdict.flagged, "wrong": wrong}

    def _profile(self, seed: int) -> Cell:
        classifier, subject = self.classifier, self.subject
        generator, stage = torch.Generator().manual_seed(seed), subject.last_stage
        fitting = FittingSet(
            classifier,
            subject.fitting[:PROFILED_IMAGES],
            generator,
        )
        margins = [margin(trace.logits, trace.label) for _, trace in fitting.traces(())]
        clean, attacked = fitting.paired(
            lambda x: classifier.trace(x, [stage]).features[stage].flatten(1).cpu()
        )
        pool = torch.randperm(clean.shape[1], generator=generator)[:PROFILED_UNITS]
        utility = unit_utility(clean[:, pool], attacked[:, pool])
        ranked = pool[utility.isfinite()][utility[utility.isfinite()].argsort(descending=True)]
        units = torch.cat([ranked[:3], ranked[-3:]])
        spread, centre = torch.std_mean(clean[:, units], 0)
        return {
            "usual_margin": torch.cat(margins).median().cpu(),
            "dead_gradients": dead_gradients(classifier, subject.evaluated, subject.labels),
            "layer_utilities": torch.tensor(
                list(layer_utilities(fitting, classifier.description.blocks).values())
            ),
            "z_scores": torch.stack(
                [(each[:, units] - centre) / spread for each in (clean, attacked)]
            ),
        }


def timing(scale: Scale, device: torch.device, channels: int, side: int, seed: int) -> Cell:
    """Seconds for a batch of 128, as in the paper's Figure 2b. Training would not change them."""
    recipe, generator = next(iter(scale.recipes.values())), torch.Generator().manual_seed(seed)
    network = Network(Blueprint(recipe.architecture, recipe.width, channels, 10)).to(device).eval()
    images = torch.rand(
        max(TIMED_IMAGES, scale.fitted // 8), channels, side, side, generator=generator
    )
    classifier, source = wrap(network, images)
    runners: dict[str, Callable[[Tensor], object]] = {"bare": lambda batch: network(batch).cpu()}
    for name in ("meetsafe", "default"):
        scorer = Scorer(classifier, DETECTORS.make(name))
        runners[name] = Guard(fit_guard(scorer, classifier.images(source), name, ALARM_RATE))
    batch = images[:TIMED_IMAGES].to(device)
    return {
        name: torch.tensor(
            min(timeit.repeat(partial(runner, batch), number=1, repeat=TIMED_ROUNDS))
        )
        for name, runner in runners.items()
    }
