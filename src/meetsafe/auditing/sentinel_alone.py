"""The user's other choice: the sentinel as the classifier, rejecting its own low margins."""

from dataclasses import asdict
from functools import partial
from typing import TypedDict

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.objective import Backing, Copies
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, Run
from meetsafe.data.images import ImageSet
from meetsafe.guard.core import Guard
from meetsafe.ops.rates import Rate, rate


class Alone(TypedDict):
    accuracy: Rate
    evasion: Rate


@torch.no_grad()
def sentinel_alone(
    guard: Guard,
    attack: Attack,
    budget: Budget,
    attacked: ImageSet,
    others: ImageSet,
    labels: Tensor,
    run: Run,
) -> Alone | None:
    """Its accuracy on all the images, and its evasion on those that the guard was attacked on.

    The others set its threshold, so there is no answer without enough of them.
    """
    sentinel, classifier = guard.detector.sentinel, guard.classifier
    if sentinel is None or len(others) * guard.alarm_rate < 1:
        return None
    margins = partial(sentinel.supports, discount=0.0)
    best = [margins(b, classifier).cpu().max(1) for each in (others, attacked) for b in each]
    sureness, predicted = (torch.cat(column) for column in zip(*best, strict=True))
    threshold = max(0.0, float(sureness[: len(others)].quantile(guard.alarm_rate)))
    objective = Backing(classifier, margins, threshold, sentinel.passes)
    copies = Copies(objective)

    def compute(part: ImageSet, seed: int) -> Cell:
        clean, truth = (each.to(classifier.device) for each in (*part, labels[part.rows]))
        generator = torch.Generator().manual_seed(seed)
        task = Task(objective, clean, truth, None, budget, generator, copies)
        return {"evaded": attack.attempt(task).success.cpu()}

    settings = {"alone": threshold, "attack": asdict(attack), "budget": asdict(budget)}
    evaded = run.over_batches("Attacking the sentinel alone", attacked, settings, compute)["evaded"]
    truth = torch.cat([labels[others.rows], labels[attacked.rows]])
    return Alone(accuracy=rate(predicted == truth), evasion=rate(evaded))
