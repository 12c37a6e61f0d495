"""The fast gradient sign method (Goodfellow et al. 2015)."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.ascent import projected_ascent
from meetsafe.attacks.base import Attack
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Fgsm(Attack):
    """One step of the whole budget up the cross-entropy, or with `on_margin` the logit margin."""

    on_margin: bool = False

    def search(self, task: Task) -> Tensor:
        # One step does not repay a tuned copy.
        exact, goal = task.exact(), task.goal
        gain = (lambda response: goal.margin(response.logits)) if self.on_margin else goal.gain
        stepped = projected_ascent(lambda x: exact.ascent(x, gain)[0], task.clean, task.budget, 1)
        return task.budget.filled(stepped, task.clean)
