"""Attacking images in rounds: cheap attacks on all of them, and dear ones on those still standing.

Every trial runs on the first round, which is the sample for the report's tables. Later rounds get
only the trials that decide evasion. A round that has begun is always finished and counted. Images
that stand take longest, so dropping unfinished ones would bias the rate.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from meetsafe.auditing.outcomes import Outcome, TrialRunner, evaded_in, on_any
from meetsafe.auditing.runs import Cell, joined
from meetsafe.auditing.stopping import Clock, Looks, is_above, is_below
from meetsafe.auditing.trials import EVERY_IMAGE, INFORMED, Trial
from meetsafe.data.images import ImageSet
from meetsafe.support.feedback import Advance, no_display, progress

# How many of the attacked images are kept for the report's gallery.
PICTURED = 16
# A trial that decides nothing starts only in this first share of the time.
TABLE_TIME = 0.5
# A round starts only if it is expected to end within this share.
ROUND_TIME = 0.9

Found = dict[str, Cell]


@dataclass(frozen=True)
class Attacked:
    """What a cascade did.

    Attributes:
        outcomes: The outcome of each trial that ran.
        count: How many images were attacked, each of them fully.
        stopped_by: "count" if all the planned images were attacked, or else "time" or "limit".
        skipped: The trials for which there was no time.
    """

    outcomes: list[Outcome]
    count: int
    stopped_by: str
    skipped: list[Trial]


@dataclass(frozen=True)
class Cascade:
    """Runs an audit's trials until the images or the time run out, or the limit is cleared.

    Attributes:
        runner: What runs each trial.
        images: The images that may be attacked, in random order.
        looks: Their division into rounds.
        clock: The time allowed.
        limit: The audit stops once the interval of evasion lies wholly on one side of this.
    """

    runner: TrialRunner
    images: ImageSet
    looks: Looks
    clock: Clock
    limit: float | None

    def run(self, planned: Sequence[Trial]) -> Attacked:
        team, (first, *waiting) = self.runner.run.team, self.looks.rounds
        with progress("Trying every attack on a sample", len(planned)) as advance:
            found, cost = self._first_round(planned, first, advance)
        trials, rounds, stopped_by = self._promoted(planned, found), [found], "count"
        # Trials that can only spare work wait for those that may spare them.
        in_order = partial(self._in_turn, sorted(trials, key=self._is_spared))
        display = progress if waiting else no_display
        with display("Attacking more images", self.looks.total - len(first)) as advance:
            while waiting and not self._is_settled(trials, rounds):
                if (began := self.clock.used(team)) + cost > ROUND_TIME:
                    stopped_by = "time"
                    break
                for found in team.share(in_order, waiting[: team.size]):
                    # Looking after each round makes the result the same for any size of team.
                    if not self._is_settled(trials, rounds):
                        rounds.append(found)
                        advance(len(waiting.pop(0)))
                cost = self.clock.used(team) - began
        if waiting and stopped_by != "time":
            stopped_by = "limit"
        spans = self.looks.rounds[: len(rounds)]
        outcomes = [_outcome(t, rounds, spans) for t in trials if t.name in rounds[0]]
        skipped = [trial for trial in trials if trial.name not in rounds[0]]
        return Attacked(outcomes, spans[-1].stop, stopped_by, skipped)

    def _first_round(
        self, planned: Sequence[Trial], span: range, advance: Advance
    ) -> tuple[Found, float]:
        """Run every trial, and also return the share of the time that the deciding ones took."""
        team, found, ends = self.runner.run.team, Found(), []
        ends.append(self.clock.used(team))
        for decides in (True, False):
            # A trial runs in the same process as the one whose images it starts from.
            chains: dict[str | None, list[Trial]] = {}
            for trial in (each for each in planned if each.decides == decides):
                chains[trial.name] = chains.get(trial.after, [])
                chains[trial.name].append(trial)

            def work(trials: list[Trial]) -> Found:
                own = self._in_turn(trials, span, found)
                advance(team.size * len(trials))
                return own

            jobs = [trials for name, trials in chains.items() if trials[0].name == name]
            found.update(chain.from_iterable(each.items() for each in team.share(work, jobs)))
            ends.append(self.clock.used(team))
        pictured = {n: c | {"images": c["images"][:PICTURED].clone()} for n, c in found.items()}
        return pictured, team.size * (ends[1] - ends[0])

    def _in_turn(self, trials: Sequence[Trial], span: range, known: Found | None = None) -> Found:
        """Run the trials in order on one round. Only the first round keeps its pixels."""
        found, images = dict(known or {}), self.images[span.start : span.stop]
        for trial in trials:
            is_late = not trial.decides and self.clock.used() > TABLE_TIME
            if is_late or (trial.after and trial.after not in found):
                continue
            rows = torch.arange(span.start, span.stop) < trial.sample
            if trial.decides and not rows.all():
                rows |= self._worth_attacking(trial, trials, found, len(span))
            if earlier := found.get(trial.after or ""):
                rows &= earlier["tried"]
                earlier = {key: part[rows] for key, part in earlier.items()}
            if rows.any():
                cell = self.runner.cell(trial, images[rows.numpy()], earlier)
                found[trial.name] = _spread(cell, rows)
        own = {trial.name: found[trial.name] for trial in trials if trial.name in found}
        if span.start:
            return {n: c | {"images": c["images"][:0].clone()} for n, c in own.items()}
        return own

    def _is_spared(self, trial: Trial) -> bool:
        """Whether the trial skips the images on which the informed attacker could do nothing.

        With a robust sentinel those are most images, and a weaker attacker does no better there.
        """
        is_dear = trial.sample != EVERY_IMAGE and not trial.knows_guard
        return is_dear and bool(self.runner.judge.scorer.robust_sentinels)

    def _worth_attacking(
        self, trial: Trial, trials: Sequence[Trial], found: Found, count: int
    ) -> Tensor:
        standing = ~self._won(trial.attacker, trials, found, count)
        if self._is_spared(trial):
            return standing & self._won(INFORMED, trials, found, count)
        return standing

    def _won(self, attacker: str, trials: Sequence[Trial], found: Found, count: int) -> Tensor:
        """Return the images of a round on which this attacker has evaded within the budget."""
        eps = min(trial.budget.eps for trial in trials if trial.decides)
        usable = (t for t in trials if t.is_open_to(attacker) and t.budget.eps <= eps)
        wins = [evaded_in(found[trial.name]) for trial in usable if trial.name in found]
        return on_any([torch.zeros(count, dtype=torch.bool), *wins])

    def _promoted(self, planned: Sequence[Trial], found: Found) -> list[Trial]:
        """Let an attack of the table decide too, if it evaded where the deciding ones did not."""
        trials, count = list(planned), len(self.looks.rounds[0])
        for place, trial in enumerate(trials):
            if trial.role == "row" and not trial.own_budget and trial.name in found:
                won = self._won(trial.attacker, [t for t in trials if t.decides], found, count)
                if (evaded_in(found[trial.name]) & ~won).any():
                    trials[place] = replace(trial, decides=True)
        return trials

    def _is_settled(self, trials: Sequence[Trial], rounds: Sequence[Found]) -> bool:
        if self.limit is None:
            return False
        pairs = zip(rounds, self.looks.rounds, strict=False)
        won = torch.cat([self._won(INFORMED, trials, found, len(span)) for found, span in pairs])
        evasion = self.looks.rate(int(won.sum()), len(won))
        return is_below(evasion, self.limit) or is_above(evasion, self.limit)


def _spread(cell: Cell, rows: Tensor) -> Cell:
    """Give a cell an entry for every image of the round, with zeros where it was not tried."""
    spread = {key: part.new_zeros(len(rows), *part.shape[1:]) for key, part in cell.items()}
    for key, part in cell.items():
        spread[key][rows] = part
    return spread | {"tried": rows}


def _outcome(trial: Trial, rounds: Sequence[Found], spans: Sequence[range]) -> Outcome:
    first = rounds[0][trial.name]

    def untried(count: int) -> Cell:
        return {key: part.new_zeros(count) for key, part in first.items()} | {
            "images": first["images"][:0]
        }

    pairs = zip(rounds, spans, strict=True)
    return Outcome(trial, **joined([f.get(trial.name) or untried(len(span)) for f, span in pairs]))
