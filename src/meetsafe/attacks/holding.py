"""Steps that move the fragile parts of a guard while its robust sentinels stay quiet."""

import math

import torch
from torch import Tensor

from meetsafe.attacks.adam import Adam
from meetsafe.attacks.budget import per_image, unit_length
from meetsafe.attacks.descent import SmoothStepper
from meetsafe.attacks.halving import slack
from meetsafe.attacks.task import Task

# The range of the weight of the sentinels' gradient, where the other gradient has a weight of 1.
LEAST_WEIGHT, MOST_WEIGHT, BISECTIONS = 0.05, 50.0, 6
# The slack to keep, and the most that may be owed, as shares of what a step across the whole budget
# would change.
RESERVE, MOST_OWED = 0.005, 0.05
FEEDBACK = 0.5


class HoldingStepper(SmoothStepper):
    """Follows a gradient, mixed with just enough of the robust sentinels' to keep passing them.

    A fixed weight either wastes the sentinels' small slack or leaves the other networks too little
    of the budget. So each step takes, for each image, the least weight at which the linearised
    sentinels still pass. The other gradient then gets the pixels that they care least about.
    """

    def __init__(self, task: Task, start: Tensor, steps: int, step_size: float) -> None:
        super().__init__(task, start, steps, step_size)
        assert task.objective.robust_part is not None
        self.sentinels = task.against(task.objective.robust_part)
        self.held, self.owed = Adam(start), start.new_zeros(len(start))

    def keep(self, rows: Tensor) -> None:
        super().keep(rows)
        self.held.keep(rows)
        self.sentinels, self.owed = self.sentinels[rows], self.owed[rows]

    def step(self, point: Tensor, clean: Tensor, gradient: Tensor, gain: Tensor) -> Tensor:
        slope, response = self.sentinels.ascent(self.budget.admit(point, clean), slack)
        reach = self.budget.eps * (slope * self.budget.steepest(slope)).sum((1, 2, 3))
        shortfall = (RESERVE * reach - slack(response)).nan_to_num()
        # The linearised sentinels promise too much, so a shortfall is added to later demands.
        self.owed = (self.owed + FEEDBACK * shortfall).relu().minimum(MOST_OWED * reach)
        mean, square = self.adam.moments(unit_length(gradient))
        held_mean, held_square = self.held.moments(unit_length(slope))

        def ahead(log_weight: Tensor) -> Tensor:
            weight = per_image(log_weight.exp())
            mixed = mean.addcmul(held_mean, weight), square.addcmul(held_square, weight.square())
            return self.moved(point, clean, *mixed)

        low, high = (torch.full_like(reach, math.log(w)) for w in (LEAST_WEIGHT, MOST_WEIGHT))
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            holds = ahead(middle).sub_(point).mul_(slope).sum((1, 2, 3)) >= shortfall + self.owed
            low, high = low.where(holds, middle), middle.where(holds, high)
        return ahead(high)
