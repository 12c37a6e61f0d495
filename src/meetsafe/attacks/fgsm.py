"""The fast gradient sign method (Goodfellow et al. 2015)."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Attack
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Fgsm(Attack):
    """The fast gradient sign method, which spends the whole budget on one step.

    The result is `x + eps * sign(∇loss)`. In l2, the gradient scaled to length 1 replaces its sign.
    It is from [Goodfellow et al. (2015)](https://arxiv.org/abs/1412.6572).

    Args:
        on_margin: Follow the logit margin instead of the cross-entropy.
    """

    on_margin: bool = False

    def search(self, task: Task) -> Tensor:
        # Making a faster copy of the model would take longer than this one step.
        exact, goal = task.exact(), task.goal
        gain = (lambda response: goal.margin(response.logits)) if self.on_margin else goal.gain
        stepped = projected_ascent(lambda x: exact.ascent(x, gain)[0], task.clean, task.budget, 1)
        return task.budget.filled(stepped, task.clean)
