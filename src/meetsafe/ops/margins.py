"""Logit margins."""

import torch
from torch import Tensor


def margin(logits: Tensor, classes: Tensor) -> Tensor:
    """How far each row's given class leads the best other one; negative when it trails."""
    column = classes[:, None]
    return logits.gather(1, column)[:, 0] - logits.scatter(1, column, -torch.inf).amax(1)
