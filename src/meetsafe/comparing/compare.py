"""A whole comparison, from the user's images to its summary."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.attacks.budget import Budget
from meetsafe.auditing.metrics import auroc
from meetsafe.auditing.runs import Cell
from meetsafe.auditing.trials import EFFORTS
from meetsafe.comparing.contest import CLEAN, Contest, Data, Verdicts
from meetsafe.comparing.informed import InformedAttacker
from meetsafe.comparing.methods import unaware_methods
from meetsafe.comparing.ranking import caught_shares, mean_of, ranks, worst_attack
from meetsafe.data.distinct import UniqueImages
from meetsafe.data.sources import Source
from meetsafe.guard.split import unseen_by
from meetsafe.models.classifier import Classifier
from meetsafe.ops.rates import rate

FORMAT_VERSION = 1
MAX_TESTED_IMAGES = 5000


def data_from(
    classifier: Classifier, clean: Source, test: Source, labels: Tensor, count: int
) -> Data:
    """Choose distinct images that the model never trained on, with none in both sets."""
    fitting, tested = (
        unseen_by(UniqueImages.of(classifier.images(source), classifier.seed), [classifier])
        for source in (clean, test)
    )
    tested = tested.without(fitting.hashes, "are also among the clean images for fitting")
    if len(tested := tested[: max(MAX_TESTED_IMAGES, 2 * count)]) == 0:
        raise ValueError(
            "no test image is left; give some that are not among the clean images, and that the "
            "model never trained on"
        )
    return Data(fitting, tested, labels[tested.images.rows])


def run_comparison(contest: Contest, budget: Budget, effort: str, count: int) -> dict[str, Any]:
    """Attack `count` correctly classified images, and return the summary as JSON values."""
    predicted, goal, geometry = contest.predicted(), contest.goal, contest.classifier.geometry
    if not (correct := predicted == goal.labels).any():
        raise ValueError("the model classifies none of the test images correctly; check the labels")
    # Only these can be flagged, so false alarms are counted among them.
    flaggable = torch.isin(predicted, torch.tensor(goal.allowed)) | (not goal.allowed)
    if len(rows := (correct & goal.possible).nonzero()[:count, 0]) == 0 or not flaggable.any():
        raise ValueError("the test images must include both harmless ones and others; add some")
    gradients = contest.classifier.has_gradients
    within, beyond = unaware_methods(budget, geometry, EFFORTS[effort], gradients=gradients)
    attacked = contest.attacked(within | beyond, rows)
    verdicts = contest.verdicts(attacked, rows)
    costs = contest.each("Timing", contest.cost)
    attacker = InformedAttacker(contest, rows, {name: attacked[name] for name in within}, verdicts)
    unaware = {name: rate(evaded) for name, evaded in attacker.evaded.items()}
    informed = attacker.run(budget, EFFORTS[effort])
    contest.run.finish()

    fooled = {name: cell["fooled"] for name, cell in attacked.items()}
    shares = {
        name: caught_shares([own[a] for a in within], [fooled[a] for a in within])
        for name, own in verdicts.items()
    }
    detectors = []
    for name, rank in ranks(shares).items():
        attacks = _by_attack(verdicts[name], fooled, flaggable)
        detectors.append(
            {
                "name": name,
                "rank": rank,
                "caught": mean_of(shares[name]),
                "worst_attack": worst_attack({a: attacks[a]["caught"] for a in within}),
                "false_alarms": rate(verdicts[name][CLEAN]["flagged"][flaggable]),
                "evaded": {
                    "unaware": unaware[name],
                    "informed": rate(informed[name]) if name in informed else None,
                },
                "cost": _cost(costs[name]) if name in costs else None,
                "attacks": attacks,
            }
        )
    return {
        "format_version": FORMAT_VERSION,
        "release": __version__,
        "threat": {"norm": budget.norm, "eps": budget.eps, "text": str(budget)},
        "effort": effort,
        "seed": contest.run.seed,
        "alarm_rate": contest.rate,
        "harmless": [contest.classifier.classes.name(index) for index in goal.allowed],
        "gradients": gradients,
        "device": contest.classifier.module_device.type,
        "clean_images": len(contest.data.fitting),
        "accuracy": rate(correct),
        "fooled_without_guard": rate(attacker.fooled),
        "attacks": [
            {"name": name, "within_budget": name in within, "success": rate(each)}
            for name, each in fooled.items()
        ],
        "ranking": detectors,
        "failures": dict(contest.failures),
    }


def _by_attack(
    verdicts: Verdicts, fooled: Mapping[str, Tensor], flaggable: Tensor
) -> dict[str, Any]:
    return {
        attack: {
            "caught": rate(verdicts[attack]["flagged"][won]),
            "auroc": auroc(verdicts[CLEAN]["score"][flaggable], verdicts[attack]["score"][won]),
        }
        for attack, won in fooled.items()
    }


def _cost(cell: Cell) -> dict[str, float]:
    return {"seconds": float(cell["guard"]), "passes": float(cell["guard"] / cell["bare"])}
