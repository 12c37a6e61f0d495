"""The few quick attacks by which `fit` finds out what each part of a guard is worth."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack, AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.channels import Jpeg, Through, through
from meetsafe.attacks.ddn import Ddn
from meetsafe.attacks.fgsm import Fgsm
from meetsafe.attacks.field.augmented import Augmented, Coarse
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.pgd import Pgd
from meetsafe.attacks.task import Task
from meetsafe.models.classifier import Classifier, Execution
from meetsafe.support.feedback import progress

# Each attack with its budgets in grey levels. DDN finds the least change, so it has none.
ATTACKS: dict[str, tuple[Attack, Sequence[int]]] = {
    "FGSM": (Fgsm(), (4, 12, 36)),
    "PGD": (Pgd(6), (1, 3, 9)),
    "PGD saved as JPEG": (through(Pgd(6), "jpeg:90"), (4, 12, 36)),
    "DDN": (Ddn(8), ()),
    "augmented": (Augmented(10), (3, 9, 27)),
    "coarse": (Coarse(8), (8, 24, 72)),
}
# The next budget is tried while an attack fools less than this share of the images.
ENOUGH = 0.25
FEWEST_SUCCESSES = 4


def attacked_sets(
    classifier: Classifier, clean: Tensor, harmless: tuple[int, ...], *, exact: bool
) -> Iterator[tuple[str, AttackResult]]:
    """Yield the name and the result of each attack that fools the model on some of the images."""
    if not classifier.has_gradients:
        return
    generator, clean = torch.Generator().manual_seed(classifier.seed), clean.to(classifier.device)
    goal = Goal(classifier(clean).argmax(1), allowed=harmless)
    execution = Execution.for_search(exact=exact)
    task = Task(Unguarded(classifier), clean, goal, Budget("l2"), generator, execution)
    with progress("Trying attacks", len(ATTACKS)) as advance:
        for name, (attack, budgets) in ATTACKS.items():
            needs_jpeg = isinstance(attack, Through) and isinstance(attack.channel, Jpeg)
            if not needs_jpeg or classifier.geometry.channels in {1, 3}:
                result = _first_that_works(attack, task, budgets)
                if result.success.sum() >= FEWEST_SUCCESSES:
                    yield (
                        f"{name} {round(255 * result.budget.eps)}/255" if budgets else name,
                        result,
                    )
            advance(1)


def _first_that_works(attack: Attack, task: Task, budgets: Sequence[int]) -> AttackResult:
    size = task.objective.classifier.batch_size
    for budget in [Budget("linf", levels / 255) for levels in budgets] or [task.budget]:
        batches = (
            replace(task[row : row + size], budget=budget) for row in range(0, len(task), size)
        )
        result = AttackResult.joined(list(map(attack.attempt, batches)), task.clean.device)
        if result.success.float().mean() >= ENOUGH:
            break
    return result
