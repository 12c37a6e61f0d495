"""From data sets to the report."""

from functools import cache, partial
from pathlib import Path

import torch

from meetsafe.auditing.runs import Cell, Run
from meetsafe.detection.registry import DETECTORS
from meetsafe.models.classifier import plain_mode
from meetsafe.papers.report import write_report
from meetsafe.papers.stages import stage
from meetsafe.papers.stenhuis.cells import Cells, timing
from meetsafe.papers.stenhuis.entrants import detectors
from meetsafe.papers.stenhuis.figures import figures
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import SCALES, Scale, Setup
from meetsafe.papers.stenhuis.subjects import Subjects
from meetsafe.papers.stenhuis.tables import tables
from meetsafe.team import ALONE, Team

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
def measure(scale: Scale, subjects: Subjects, run: Run) -> Results:
    team, setups, results = run.team, scale.setups, Results()
    cells = cache(lambda setup: Cells(subjects.open(setup), scale, run))
    # One rank downloads, so that none reads a file that another is still writing.
    for name in {setup.data for setup in setups} if team.is_main else ():
        for split in ("train", "test"):
            subjects.data(name, split)
    team.gather(None)
    stage(team, "Training models", subjects.train, setups)
    results.models = stage(team, "Profiling models", lambda setup: cells(setup).model(), setups)
    attacks = [(setup, name) for setup in setups for name in cells(setup).attacks()]
    stage(team, "Grey-box attacks", lambda unit: len(cells(unit[0]).attacked(unit[1])), attacks)
    pairs = [(setup, name) for setup in setups for name in detectors(setup)]
    results.verdicts = stage(
        team, "Detectors", lambda unit: cells(unit[0]).scores(detectors(unit[0])[unit[1]]), pairs
    )
    white_box = stage(
        team,
        "White-box attacks",
        lambda unit: cells(unit[0]).white_box(detectors(unit[0])[unit[1]]),
        [pair for pair in pairs if _needs_white_box(results, *pair)],
    )
    for pair, verdicts in white_box.items():
        results.verdicts[pair] |= verdicts
    # On one rank and after all else, so that nothing competes with it.
    if team.is_main:

        def timed(shape: tuple[int, int]) -> Cell:
            settings = {"timed": shape, "scale": scale.name, "device": subjects.device.type}
            return run.cell(settings, partial(timing, scale, subjects.device, *shape))

        cells_by_shape = stage(ALONE, "Timing", timed, scale.timed)
        results.timings = {c * side**2: cell for (c, side), cell in cells_by_shape.items()}
    return results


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
    scale, run = SCALES[scale_name], Run(output / "work", {"paper": "meetsafe"}, seed, team)
    subjects = Subjects(scale, run, data_dir, space, device)
    results = measure(scale, subjects, run)
    if not team.is_main:
        return
    radii = {s.data: subjects.open(s).budget.eps for s in scale.setups}
    in_pixels = ", ".join(f"{radius:.2f} for {data}" for data, radius in radii.items())
    departures = [
        *scale.departures,
        f"The l2 radius of 5 (--space {space}) is, in pixels, {in_pixels}.",
    ]
    about = {"paper": "MeetSafe", "introduction": INTRODUCTION, "scale": scale.name, "seed": seed}
    timings = {n: {k: float(v) for k, v in cell.items()} for n, cell in results.timings.items()}
    summary = {"radii": radii, "cells": list(results.records()), "timings": timings}
    write_report(
        output, about | {"departures": departures}, tables(results), figures(results), summary
    )
