"""Keeping each image's first win over a series of searches."""

from collections.abc import Callable

import torch
from torch import Tensor

from meetsafe.attacks.base import Best
from meetsafe.attacks.task import Task

# A search takes the images that are still open and a start for each, and gives candidates.
Search = Callable[[Task, Tensor], Tensor]


class Results:
    """Each image's win, or its nearest miss while it has none.

    Attributes:
        open: The images that are still worth searching on.
        won: The images that have a win on the exact objective.
        reachable: The images for which an easier part of the objective has been beaten.
    """

    def __init__(self, task: Task, among: Tensor | None = None) -> None:
        self.task, self.best = task, Best(task.clean)
        self.won = torch.zeros_like(task.goal.labels, dtype=torch.bool)
        self.open, self.reachable = ~self.won if among is None else among.clone(), self.won.clone()
        self.offer(task.clean)

    def offer(self, images: Tensor, among: Tensor | bool = True) -> None:
        """Judge these candidates as they are."""
        self.run(lambda task, start: start, images, among=among)

    def run(
        self,
        search: Search,
        start: Tensor,
        targets: Tensor | None = None,
        among: Tensor | bool = True,
    ) -> None:
        """Search on the open images. With `targets` the search aims there, but any win counts."""
        if len(rows := (self.open & among).nonzero()[:, 0]) == 0:
            return
        task = self.task[rows]
        aimed = task if targets is None else task.with_goal(targets=targets[rows])
        found = task.budget.admit(search(aimed, start[rows]), task.clean)
        response = task.exact().respond(found)
        self.won[rows] = won = task.goal.won(response)
        self.open[rows] = ~won
        self.best.offer(found, task.goal.hinge(response).masked_fill(won, torch.inf), rows=rows)
