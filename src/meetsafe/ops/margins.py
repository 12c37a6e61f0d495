"""Logit margins."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from meetsafe.ops.devices import constant

# `supports` subtracts this share of a logit's distance above the mean of this many top logits.
DISCOUNT, TOP_LOGITS = 0.3, 10


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the given class's logit minus the highest other logit, for each row."""
    column = classes[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def agreement(scores: Tensor, classes: Tensor) -> float:
    """Return the share of rows whose highest score is for the given class."""
    return float((scores.argmax(1) == classes).float().mean())


def is_among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    """Return whether each label is one of these classes. ONNX has no `torch.isin`."""
    return (labels[..., None] == constant(labels, tuple(classes))).any(-1)


def merged(
    scores: Tensor, classes: Sequence[int], add: Callable[..., Tensor] = torch.logsumexp
) -> tuple[Tensor, Tensor]:
    """Make one class of several. Return the new scores, and each old class's column in them."""
    count = scores.shape[-1]
    if len(classes) < 2:
        return scores, torch.arange(count, device=scores.device)
    others = [each for each in range(count) if each not in classes]
    columns = dict.fromkeys(classes, 0) | {each: place for place, each in enumerate(others, 1)}
    together = add(scores[..., list(classes)], -1, keepdim=True)
    column_of = torch.tensor([columns[each] for each in range(count)], device=scores.device)
    return torch.cat([together, scores[..., others]], -1), column_of


def supports(logits: Tensor, discount: float = DISCOUNT, harmless: Sequence[int] = ()) -> Tensor:
    """Return each class's margin, minus a share of its distance above the mean top logit.

    A robust model is unsure of a hard clean image among many classes, but of an attacked one
    between two: the true class and the attacker's. The discount tells these apart. The
    `harmless` classes count as one, since a mix-up among them does no harm.
    """
    logits, column_of = merged(logits, harmless)
    leading = logits.topk(min(TOP_LOGITS, logits.shape[-1])).values
    first, second = leading[..., :1], leading[..., 1:2]
    is_first = torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, True)
    margins = logits - second.where(is_first, first)
    return (margins - discount * (logits - leading.mean(-1, keepdim=True)))[..., column_of]
