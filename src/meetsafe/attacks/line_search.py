"""Scaling a least-norm result so that it still just succeeds after rounding to 8 bits."""

import torch
from torch import Tensor

from meetsafe.attacks.budget import per_image
from meetsafe.attacks.task import Task

FIRST_GROWTH, PRECISION, MAX_TRIES = 0.01, 0.006, 16


def line_search(task: Task, found: Tensor, *, shrink: bool = True) -> Tensor:
    """Return the shortest multiple of each change that succeeds on the exact model once rounded.

    A search stops just past the decision boundary of a faster copy, so rounding or the exact model
    would undo most of its successes. Without `shrink`, a change that already succeeds is kept as it
    is. Where no multiple succeeds, the clean image is returned.
    """
    change, result = found - task.clean, task.clean.clone()
    losing = torch.zeros(len(task), device=change.device)
    winning, scale = torch.full_like(losing, torch.inf), torch.ones_like(losing)
    searching = change.flatten(1).any(1)
    for attempt in range(MAX_TRIES):
        if not searching.any():
            break
        stretched = torch.addcmul(task.clean, change, per_image(scale))
        candidate = task.budget.admit(stretched, task.clean)
        won = task.confirmed(candidate, searching)
        result[won] = candidate[won]
        winning, losing = scale.where(won, winning), scale.where(searching & ~won, losing)
        growth = 1 + FIRST_GROWTH * 2**attempt
        bisected = torch.where(losing > 0, (losing + winning) / 2, winning / growth)
        scale = torch.where(winning.isinf(), losing * growth, bisected)
        # The further the scale is from 1, the less precisely it needs to be found.
        enough = PRECISION + 0.1 * (scale - 1).abs().clamp(max=1)
        searching &= (winning > losing * (1 + enough)) & (shrink | (losing > 0))
    return result
