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


def margins(logits: Tensor, harmless: Sequence[int] = ()) -> Tensor:
    """Return each class's logit minus the highest other. The `harmless` classes count as one."""
    logits, column_of = merged(logits, harmless)
    return _margins(logits, logits.topk(2).values)[..., column_of]


def log_odds(logits: Tensor) -> Tensor:
    """Return log(p / (1 - p)) for each class, without loss where p is near 1."""
    is_first = _is_first(logits)
    rest = logits.logsumexp(-1, True) + (-logits.softmax(-1).masked_fill(is_first, 0)).log1p()
    rest_of_first = logits.masked_fill(is_first, -torch.inf).logsumexp(-1, True)
    return logits - rest_of_first.where(is_first, rest)


def supports(logits: Tensor, harmless: Sequence[int] = ()) -> Tensor:
    """Return each class's margin, minus a share of its distance above the mean top logit.

    A robust model is unsure of a hard clean image among many classes, but of an attacked one
    between two: the true class and the attacker's. The discount tells these apart.

    With `harmless` classes, which count as one, the support is the log-odds. Such a sentinel is
    not trained to keep the other classes apart under attack, so nothing may depend on their order.
    """
    if harmless:
        logits, column_of = merged(logits, harmless)
        return log_odds(logits)[..., column_of]
    leading = logits.topk(min(TOP_LOGITS, logits.shape[-1])).values
    return _margins(logits, leading) - DISCOUNT * (logits - leading.mean(-1, keepdim=True))


def _margins(logits: Tensor, leading: Tensor) -> Tensor:
    return logits - leading[..., 1:2].where(_is_first(logits), leading[..., :1])


def _is_first(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, True)
