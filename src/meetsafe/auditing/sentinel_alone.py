"""A baseline for the guard: its sentinel used as the classifier, rejecting low margins."""

from dataclasses import asdict
from typing import TypedDict

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.task import Task
from meetsafe.auditing.outcomes import flaggable
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier import EXACT, Execution
from meetsafe.ops.margins import margins
from meetsafe.ops.rates import Rate, rate


class Baseline(TypedDict):
    """`no_right_answer` is the share of clean images that are misclassified or rejected."""

    accuracy: Rate
    no_right_answer: Rate
    evasion: Rate


@torch.no_grad()
def sentinel_alone(
    scorer: Scorer,
    attack: Attack,
    budget: Budget,
    execution: Execution,
    attacked: ImageSet,
    others: ImageSet,
    labels: Tensor,
    run: Run,
) -> Baseline | None:
    """Measure the first sentinel's accuracy on all the images, and its evasion on `attacked`.

    Its threshold is set on `others`, so that it rejects as many clean images as the guard does.
    Like the guard, it rejects only images with a harmless label if there are such classes.
    The result is None if the guard has no sentinel, or if `others` are too few for that.
    """
    alarm_rate = scorer.calibration.rate
    if not scorer.robust_sentinels or len(others) == 0:
        return None
    sentinel, classifier = scorer.robust_sentinels[0], scorer.classifier
    batches = (batch for each in (others, attacked) for batch in each)
    best = [sentinel.supports(batch, EXACT, margins).cpu().max(1) for batch in batches]
    leads, predicted = (torch.cat(column) for column in zip(*best, strict=True))
    can_reject = flaggable(predicted, scorer.harmless)
    if len(usual := leads[: len(others)][can_reject[: len(others)]]) * alarm_rate < 1:
        return None
    threshold = max(0.0, float(usual.quantile(alarm_rate)))
    objective = sentinel.objective(threshold, margins)
    objective.harmless = scorer.harmless

    def compute(part: ImageSet, seed: int) -> Cell:
        clean, truth = (each.to(classifier.device) for each in (*part, labels[part.rows]))
        generator = torch.Generator().manual_seed(seed)
        goal = Goal(truth, allowed=scorer.harmless)
        task = Task(objective, clean, goal, budget, generator, execution)
        return {"evaded": attack.attempt(task).success.cpu()}

    settings = {"alone": threshold, "attack": asdict(attack), "budget": asdict(budget)}
    settings["rows"] = attacked.rows.tolist()
    evaded = run.over_batches("Attacking the sentinel alone", attacked, settings, compute)["evaded"]
    truth = torch.cat([labels[others.rows], labels[attacked.rows]])
    lost = (predicted != truth) | (can_reject & (leads < threshold))
    return Baseline(
        accuracy=rate(predicted == truth), no_right_answer=rate(lost), evasion=rate(evaded)
    )
