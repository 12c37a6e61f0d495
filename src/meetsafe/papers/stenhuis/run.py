"""The stages of the reproduction, from the data sets to the report."""

import math
from functools import cache

from meetsafe.comparing.cells import TIMED_IMAGES, stage
from meetsafe.detection.registry import DETECTORS
from meetsafe.models.classifier import plain_mode
from meetsafe.papers.base import Reproduction
from meetsafe.papers.claims import claims_table
from meetsafe.papers.report import write_report
from meetsafe.papers.stenhuis.cells import Cells, checkpoint
from meetsafe.papers.stenhuis.claims import claims
from meetsafe.papers.stenhuis.figures import figures
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import Scale, Setup
from meetsafe.papers.stenhuis.tables import tables
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network

INTRODUCTION = (
    "Stenhuis et al. (2025), with our detectors and adaptive attack added. Rows name the paper's "
    "models. A row's regime is best where each detector takes whichever of al and rce suits it "
    "better on DeepFool, or plain if neither was run."
)


def _needs_white_box(results: Results, setup: Setup, name: str) -> bool:
    """The paper attacks each detector on its best regime, and the mixtures also on RCE."""
    in_table_4 = name in {"meetsafe", "meetsafe-4", "meetsafe-16", "i-defender", "default"}
    is_best = name in DETECTORS and setup == results.best(setup, name)
    return setup.data != "tiny-imagenet" and (is_best or (in_table_4 and setup.regime == "rce"))


def _timings(cells: Cells) -> dict[str, float]:
    """Return the seconds for a batch in the bare model and in two guards, as in Figure 2b."""
    costs = cells.each("Timing", cells.cost, ("meetsafe", "default"))
    bare = TIMED_IMAGES * min((float(cost["bare"]) for cost in costs.values()), default=0)
    return {"bare": bare} | {
        name: bare * float(c["guard"] / c["bare"]) for name, c in costs.items()
    }


def _measured(contests: dict[Setup, Cells], job: Reproduction[Scale]) -> Results:
    results = Results(
        stage("Profiling models", lambda s: contests[s].profile(), [*contests], job.team)
    )
    for setup, cells in contests.items():
        results.verdicts |= {(setup, name): found for name, found in cells.grey_box().items()}
    for setup, cells in contests.items():
        chosen = [name for name in cells.entrants if _needs_white_box(results, setup, name)]
        for name, found in cells.each("White-box attacks", cells.white_box, chosen).items():
            results.verdicts[setup, name] |= found
        if (values := math.prod(cells.classifier.geometry.shape)) not in results.timings:
            results.timings[values] = _timings(cells)
    return results


@plain_mode()
def reproduce(job: Reproduction[Scale]) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model and cell."""
    scale, examples = job.scale, cache(lambda name: Examples.read(job.data(name, "train")))
    setups = [Setup(*row) for row in job.trained] or scale.setups

    def train(setup: Setup) -> None:
        recipe = scale.recipe(setup, job.seed)
        train_network(examples(setup.data), recipe, checkpoint(job, setup), job.device)

    job.download({setup.data for setup in setups})
    if not job.trained:
        stage("Training models", train, setups, job.team)
    contests = {setup: Cells(job, setup) for setup in setups}
    results = _measured(contests, job)
    if not job.team.is_main:
        return
    radii = {setup.data: cells.budget.eps for setup, cells in contests.items()}
    in_pixels = ", ".join(f"{radius:.2f} for {data}" for data, radius in radii.items())
    departures = [
        f"Each white-box attack gets {scale.white_box or 'all'} of the images.",
        f"The l2 radius of 5 (--space {scale.space}) is, in pixels, {in_pixels}.",
        *(
            f"{n} failed on {s}: {why}"
            for s, c in contests.items()
            for n, why in c.failures.items()
        ),
    ]
    verdicts = [claim.record() for claim in claims(results)]
    summary = {"radii": radii, "cells": list(results.records()), "timings": results.timings}
    write_report(
        job.output,
        job.about("MeetSafe", INTRODUCTION, *departures),
        [claims_table(verdicts), *tables(results)],
        figures(results),
        summary | {"claims": verdicts},
    )
