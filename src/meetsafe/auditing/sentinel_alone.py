"""A baseline for the guard: its sentinel used as the classifier, rejecting low margins."""

from dataclasses import asdict
from typing import TypedDict

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.guard.scorer import Scorer
from meetsafe.models.classifier import EXACT, Execution
from meetsafe.ops.rates import Rate, rate


class Baseline(TypedDict):
    accuracy: Rate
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
    The result is None if the guard has no sentinel, or if `others` are too few for that.
    """
    alarm_rate = scorer.calibration.rate
    if not scorer.robust_sentinels or len(others) * alarm_rate < 1:
        return None
    sentinel, classifier = scorer.robust_sentinels[0], scorer.classifier
    batches = (batch for each in (others, attacked) for batch in each)
    best = [sentinel.supports(batch, EXACT, discount=0.0).cpu().max(1) for batch in batches]
    margins, predicted = (torch.cat(column) for column in zip(*best, strict=True))
    threshold = max(0.0, float(margins[: len(others)].quantile(alarm_rate)))
    objective = sentinel.objective(threshold, discount=0.0)

    def compute(part: ImageSet, seed: int) -> Cell:
        clean, truth = (each.to(classifier.device) for each in (*part, labels[part.rows]))
        generator = torch.Generator().manual_seed(seed)
        task = Task(objective, clean, Goal(truth), budget, generator, execution)
        return {"evaded": attack.attempt(task).success.cpu()}

    settings = {"alone": threshold, "attack": asdict(attack), "budget": asdict(budget)}
    evaded = run.over_batches("Attacking the sentinel alone", attacked, settings, compute)["evaded"]
    truth = torch.cat([labels[others.rows], labels[attacked.rows]])
    return Baseline(accuracy=rate(predicted == truth), evasion=rate(evaded))
