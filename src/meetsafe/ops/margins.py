"""Logit margins."""

import torch
from torch import Tensor

# The share of a class's height above the field that `supports` takes off its margin.
DISCOUNT, FIELD = 0.3, 10


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """How far each row's given class leads the best other one; negative when it trails."""
    column = classes[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)


def supports(logits: Tensor, discount: float = DISCOUNT) -> Tensor:
    """Every class's margin, less a share of its height above the mean of the leading logits.

    A robust model is unsure of a hard clean image among many classes, but of an attacked one
    between two: the true class and the attacker's. The discount tells these apart.
    """
    leading = logits.topk(min(FIELD, logits.shape[-1])).values
    first, second = leading[..., :1], leading[..., 1:2]
    is_first = torch.arange(logits.shape[-1], device=logits.device) == logits.argmax(-1, True)
    margins = logits - second.where(is_first, first)
    return margins - discount * (logits - leading.mean(-1, keepdim=True))
