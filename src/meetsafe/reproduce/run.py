"""From data sets to the report."""

import json
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import torch

from meetsafe import __version__
from meetsafe.classifier import plain_mode
from meetsafe.detectors.registry import DETECTORS
from meetsafe.evaluation.charts import data_url, rendered
from meetsafe.evaluation.runs import Cell, Run
from meetsafe.feedback import no_display, progress, progress_display
from meetsafe.reproduce.cells import Cells, timing
from meetsafe.reproduce.entrants import detectors
from meetsafe.reproduce.figures import figures
from meetsafe.reproduce.results import Results
from meetsafe.reproduce.scales import Scale, Setup
from meetsafe.reproduce.subjects import Subjects
from meetsafe.reproduce.tables import tables
from meetsafe.storage import write_atomically
from meetsafe.team import ALONE, Team

Unit = TypeVar("Unit")
Done = TypeVar("Done")

FORMAT_VERSION = 1


def _stage(
    team: Team, title: str, work: Callable[[Unit], Done], units: Sequence[Unit]
) -> dict[Unit, Done]:
    """Share the units out under one progress bar, in place of the many bars within them."""
    with progress(title, len(units)) as advance:

        def quietly(unit: Unit) -> Done:
            display = progress_display.set(no_display)
            try:
                return work(unit)
            finally:
                progress_display.reset(display)
                advance(team.size)

        return dict(zip(units, team.share(quietly, units), strict=True))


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
    for name in {setup.data for setup in setups} if team.leads else ():
        for split in ("train", "test"):
            subjects.data(name, split)
    team.gather(None)
    _stage(team, "Training models", subjects.train, setups)
    results.models = _stage(team, "Profiling models", lambda setup: cells(setup).model(), setups)
    attacks = [(setup, name) for setup in setups for name in cells(setup).attacks()]
    _stage(team, "Grey-box attacks", lambda unit: len(cells(unit[0]).attacked(unit[1])), attacks)
    pairs = [(setup, name) for setup in setups for name in detectors(setup)]
    results.verdicts = _stage(
        team, "Detectors", lambda unit: cells(unit[0]).scores(detectors(unit[0])[unit[1]]), pairs
    )
    white_box = _stage(
        team,
        "White-box attacks",
        lambda unit: cells(unit[0]).white_box(detectors(unit[0])[unit[1]]),
        [pair for pair in pairs if _needs_white_box(results, *pair)],
    )
    for pair, verdicts in white_box.items():
        results.verdicts[pair] |= verdicts
    # On one rank and after all else, so that nothing competes with it.
    if team.leads:

        def timed(shape: tuple[int, int]) -> Cell:
            settings = {"timed": shape, "scale": scale.name, "device": subjects.device.type}
            return run.cell(settings, partial(timing, scale, subjects.device, *shape))

        cells_by_shape = _stage(ALONE, "Timing", timed, scale.timed)
        results.timings = {c * side**2: cell for (c, side), cell in cells_by_shape.items()}
    return results


def reproduce(
    scale: Scale,
    output: Path,
    data_dir: Path,
    space: str,
    device: torch.device,
    seed: int,
    team: Team,
) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model, guard and cell."""
    run = Run(output / "work", {"paper": "meetsafe"}, seed, team)
    subjects = Subjects(scale, run, data_dir, space, device)
    results = measure(scale, subjects, run)
    if not team.leads:
        return
    radii = {s.data: subjects.open(s).budget.eps for s in scale.setups}
    in_pixels = ", ".join(f"{radius:.2f} for {data}" for data, radius in radii.items())
    departures = [
        *scale.departures,
        f"The l2 radius of 5 (--space {space}) is, in pixels, {in_pixels}.",
    ]
    about = {"release": __version__, "scale": scale.name, "seed": seed, "departures": departures}
    made = [table for table in tables(results) if table.rows]
    charts = [(caption, data_url("svg+xml", drawing)) for caption, drawing in figures(results)]
    summary = {
        "format_version": FORMAT_VERSION,
        **about,
        "radii": radii,
        "cells": list(results.records()),
        "timings": {
            n: {k: float(v) for k, v in cell.items()} for n, cell in results.timings.items()
        },
    }
    for name, text in {
        "report.html": rendered("reproduction.html", **about, tables=made, charts=charts),
        "tables.md": "\n".join(table.markdown() for table in made),
        "results.json": json.dumps(summary, indent=1, allow_nan=False),
    }.items():
        write_atomically(output / name, text.encode())
