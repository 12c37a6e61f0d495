"""The attacker who knows each guard, and who reuses what worked on the model and on the others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from meetsafe.attacks.base import Attack
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.descent import USUAL, Hinge, descend
from meetsafe.attacks.objective import Unguarded
from meetsafe.attacks.task import Task
from meetsafe.auditing.runs import Cell, joined
from meetsafe.auditing.trials import Effort
from meetsafe.comparing.cells import Method, stage
from meetsafe.comparing.contest import Contest, Verdicts
from meetsafe.comparing.methods import informed_methods
from meetsafe.support.storage import tensor_digest

HEAD_START, HEAD_START_STEPS = "a short search", 30


@dataclass(frozen=True)
class HeadStart(Attack):
    """A short search on a guard, from images that already fool its model."""

    steps: int
    starts: Tensor = field(repr=False)
    # The text of an attack names its cell, and so it must change with the starts.
    digest: str = ""

    def search(self, task: Task) -> Tensor:
        return descend(task, self.starts.to(task.clean.device), self.steps, Hinge(), USUAL)


def evading(verdict: Cell) -> Tensor:
    return verdict["wrong"] & ~verdict["flagged"]


class InformedAttacker:
    """Finds the images on which each detector can be evaded.

    Every search runs only on the images on which that detector still holds. After each one, all
    the new evasions are tried on every other detector. No result depends on the detectors' order.

    Args:
        contest: The detectors.
        rows: The attacked images, as rows among the tested ones.
        attacked: The attacks on the bare model that stay within the budget.
        verdicts: Each detector's verdicts on those attacks.
    """

    def __init__(
        self,
        contest: Contest,
        rows: Tensor,
        attacked: Mapping[str, Cell],
        verdicts: Mapping[str, Verdicts],
    ) -> None:
        self.contest, self.rows, self.attacked, self.verdicts = contest, rows, attacked, verdicts
        self.fooled = torch.stack([cell["fooled"] for cell in attacked.values()]).any(0)
        self.evaded = {
            name: torch.stack([evading(own[attack]) for attack in attacked]).any(0)
            for name, own in verdicts.items()
        }

    def run(self, budget: Budget, effort: Effort) -> dict[str, Tensor]:
        """Return whether each image evades, for each detector that did not fail on the way."""
        gradients = self.contest.classifier.has_gradients
        methods = informed_methods(budget, effort, gradients=gradients)
        # The bare model is searched within the widest budget that any guard will be.
        widest = replace(budget, quantised=not gradients)
        self._fool_the_rest(Method(methods["adaptive"].attack, widest))
        short = Method(HeadStart(effort.scaled(HEAD_START_STEPS), torch.empty(0)), budget)
        for title, method in ({HEAD_START: short} | methods if gradients else methods).items():
            found = self.contest.each(f"Evading by {title}", partial(self._search, method))
            for name, wins in found.items():
                self.evaded[name][[int(place) for win in wins for place in win["places"]]] = True
            self._exchange([win for wins in found.values() for win in wins])
        return {n: each for n, each in self.evaded.items() if n not in self.contest.failures}

    def _fool_the_rest(self, method: Method) -> None:
        """Search hard on the bare model, once. No guard can be evaded where this fails."""
        contest = self.contest

        def attack(rows: Tensor, seed: int) -> Cell:
            given = contest.clean(rows), contest.goal[rows], seed
            result = contest.attack(method, *given, Unguarded(contest.classifier))
            return {"images": result.images[result.success], "fooled": result.success}

        def search(number: int) -> Cell:
            rows = self.rows[batches[number]]
            settings = method.settings() | {"hardest rows": rows.tolist()}
            cell = contest.cell(settings, partial(attack, rows))
            return {"places": batches[number][cell["fooled"]], "images": cell["images"]}

        if batches := self._batches(~self.fooled):
            wins = stage("Attacking harder", search, range(len(batches)), contest.run.team)
            for win in wins.values():
                self.fooled[win["places"]] = True
            self._exchange(list(wins.values()))

    def _search(self, method: Method, name: str) -> list[Cell]:
        wins = []
        for places in self._batches(self.fooled & ~self.evaded[name]):
            own = method
            if isinstance(attack := method.attack, HeadStart):
                starts = self._least_suspicious(name, places)
                attack = HeadStart(attack.steps, starts, tensor_digest(starts).hex())
                own = Method(attack, method.budget)
            found = self.contest.evade(name, own, self.rows[places])
            won = evading(found)
            wins.append({"places": places[won], "images": found["images"][won]})
        return wins

    def _least_suspicious(self, name: str, places: Tensor) -> Tensor:
        """Return the attacked copy of each image that fools the model with the lowest score."""
        own = [self.verdicts[name][attack] for attack in self.attacked]
        scores = torch.stack([each["score"].where(each["wrong"], torch.nan) for each in own])
        best, images = scores.nan_to_num(torch.inf).argmin(0), list(self.attacked.values())
        return torch.stack([images[best[place]]["images"][place] for place in places])

    def _exchange(self, wins: list[Cell]) -> None:
        """Try these images on every detector that still holds on their originals."""

        def passed(name: str) -> Tensor:
            is_open = ~self.evaded[name][pool["places"]]
            if not len(places := pool["places"][is_open]):
                return places
            verdict = self.contest.judged(name, pool["images"][is_open], self.rows[places])
            return places[evading(verdict)]

        if any(len(win["places"]) for win in wins):
            pool = joined(wins)
            for name, places in self.contest.each("Sharing evasions", passed).items():
                self.evaded[name][places] = True

    def _batches(self, chosen: Tensor) -> list[Tensor]:
        places = chosen.nonzero()[:, 0]
        return list(places.split(self.contest.classifier.batch_size)) if len(places) else []
