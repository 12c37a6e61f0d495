"""The fast gradient sign method (Goodfellow et al. 2015)."""

from dataclasses import dataclass

from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.task import Task


@dataclass(frozen=True)
class Fgsm(Attack):
    """One step of the whole budget up the cross-entropy, or with `on_margin` the logit margin."""

    on_margin: bool = False

    def search(self, task: Task) -> Tensor:
        gain = (lambda response: task.lead(response.logits)) if self.on_margin else task.gain
        # One step does not repay a tuned copy.
        gradient, _ = task.exact().ascent(task.clean, gain)
        stepped = task.clean + task.budget.eps * task.budget.steepest(gradient)
        return task.budget.filled(stepped, task.clean)
