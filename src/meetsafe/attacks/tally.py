"""Keeping each image's first win over a series of searches."""

from collections.abc import Callable

import torch
from torch import Tensor

from meetsafe.attacks.base import Best
from meetsafe.attacks.task import Task

# From the images still open and a start for each: a candidate for each.
Search = Callable[[Task, Tensor], Tensor]


class Tally:
    """Each image's win, or its nearest miss while it has none."""

    def __init__(self, task: Task, hopeful: Tensor | None = None) -> None:
        self.task, self.best = task, Best(task.clean)
        self.won = torch.zeros_like(task.labels) > 0
        self.hopeful = ~self.won if hopeful is None else hopeful
        self.offer(task.clean)

    def offer(self, images: Tensor, among: Tensor | bool = True) -> None:
        """Judge these candidates as they are."""
        self.run(lambda task, start: start, images, among)

    def run(self, search: Search, start: Tensor | None = None, among: Tensor | bool = True) -> None:
        """Search on the open images among these, from `start` or from their nearest misses."""
        if len(rows := (self.hopeful & ~self.won & among).nonzero()[:, 0]) == 0:
            return
        task = self.task[rows]
        found = search(task, (self.best.images if start is None else start)[rows])
        response = task.exact().respond(found := task.budget.admit(found, task.clean))
        self.won[rows] = won = task.won(response)
        self.best.offer(found, task.hinge(response).masked_fill(won, torch.inf), rows=rows)
