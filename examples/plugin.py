"""A detector and an attack of your own: `meetsafe --plugin plugin.py fit --detector energy ...`."""

from dataclasses import dataclass

import torch

from meetsafe.extend import ATTACKS, DETECTORS, Attack, Detector, Signal, TailMaximum


class Energy(Signal):
    kind = "energy"  # Its name in guard files.
    names = ("energy",)
    fitted = ("usual",)  # Tensors that `fit` sets are saved with the guard.

    def fit(self, fitting):
        self.usual = torch.cat([t.logits.logsumexp(1) for _, t in fitting.traces(())]).median()

    def forward(self, images, trace, classifier):
        return (trace.logits.logsumexp(1, keepdim=True) - self.usual).abs()


@dataclass(frozen=True)
class RandomFgsm(Attack):
    start: float = 0.5

    def search(self, task):  # MeetSafe rounds the result, holds it to the budget and checks it.
        point = task.clean.lerp(task.budget.random_point(task.clean, task.generator), self.start)
        gradient, _ = task.ascent(point)
        return point + task.budget.eps * task.budget.steepest(gradient)


DETECTORS["energy"] = lambda: Detector([Energy()], TailMaximum())
ATTACKS["random-fgsm"] = RandomFgsm
