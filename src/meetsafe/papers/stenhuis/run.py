"""The stages of the reproduction, from the data sets to the report."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from meetsafe.detection.registry import DETECTORS
from meetsafe.models.classifier import plain_mode
from meetsafe.papers.base import Reproduction
from meetsafe.papers.report import write_report
from meetsafe.papers.stenhuis.cells import Cells, checkpoint, timing
from meetsafe.papers.stenhuis.figures import figures
from meetsafe.papers.stenhuis.methods import detectors
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import SCALES, Setup
from meetsafe.papers.stenhuis.tables import tables
from meetsafe.team import Team
from meetsafe.training.examples import Examples
from meetsafe.training.loop import train_network

INTRODUCTION = (
    "Stenhuis et al. (2025), with our detectors and adaptive attack added. Rows name the paper's "
    "models. A row's regime is best where each detector takes whichever of al and rce suits it "
    "better on DeepFool."
)


def _needs_white_box(results: Results, setup: Setup, name: str) -> bool:
    """The paper attacks each detector on its best regime, and the mixtures also on RCE."""
    in_table_4 = name in {"meetsafe", "meetsafe-4", "meetsafe-16", "i-defender", "default"}
    is_best = name in DETECTORS and setup == results.best(setup, name)
    return setup.data != "tiny-imagenet" and (is_best or (in_table_4 and setup.regime == "rce"))


@plain_mode()
def reproduce(
    scale_name: str,
    output: Path,
    data_dir: Path,
    space: str,
    device: torch.device,
    seed: int,
    team: Team,
) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model, guard and cell."""
    scale = replace(SCALES[scale_name], space=space)
    job = Reproduction("meetsafe", scale, output, data_dir, device, seed, team)
    setups, cells = scale.setups, cache(partial(Cells, job))
    examples = cache(lambda name: Examples.read(job.data(name, "train")))

    def train(setup: Setup) -> None:
        recipe = scale.recipe(setup, seed)
        train_network(examples(setup.data), recipe, checkpoint(job, setup), device)

    job.download({setup.data for setup in setups})
    job.stage("Training models", train, setups)
    results = Results(job.stage("Profiling models", lambda setup: cells(setup).profile(), setups))
    attacks = [(setup, name) for setup in setups for name in cells(setup).attacks()]
    job.stage("Grey-box attacks", lambda pair: len(cells(pair[0]).attacked(pair[1])), attacks)
    configs = {(s, name): config for s in setups for name, config in detectors(s).items()}
    results.verdicts = job.stage("Detectors", lambda p: cells(p[0]).scores(configs[p]), [*configs])
    chosen = [pair for pair in configs if _needs_white_box(results, *pair)]
    white_box = job.stage("White-box attacks", lambda p: cells(p[0]).white_box(configs[p]), chosen)
    for pair, verdicts in white_box.items():
        results.verdicts[pair] |= verdicts
    if not team.is_main:
        return
    timed = job.stage("Timing", partial(timing, job), scale.timed, alone=True)
    results.timings = {channels * side**2: cell for (channels, side), cell in timed.items()}
    radii = {setup.data: cells(setup).budget.eps for setup in setups}
    in_pixels = ", ".join(f"{radius:.2f} for {data}" for data, radius in radii.items())
    departure = f"The l2 radius of 5 (--space {space}) is, in pixels, {in_pixels}."
    timings = {n: {k: float(v) for k, v in cell.items()} for n, cell in results.timings.items()}
    summary = {"radii": radii, "cells": list(results.records()), "timings": timings}
    about = job.about("MeetSafe", INTRODUCTION, departure)
    write_report(output, about, tables(results), figures(results), summary)
