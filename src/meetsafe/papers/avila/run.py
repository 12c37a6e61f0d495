"""From data sets to the report."""

from functools import cache, partial
from pathlib import Path

import torch

from meetsafe.auditing.runs import Run
from meetsafe.models.classifier import plain_mode
from meetsafe.papers.avila.cells import Cells
from meetsafe.papers.avila.figures import FIGURES, density_figure
from meetsafe.papers.avila.results import Result
from meetsafe.papers.avila.scales import NETWORKS, SCALES, Setup
from meetsafe.papers.avila.subjects import Subjects
from meetsafe.papers.avila.tables import tables
from meetsafe.papers.report import write_report
from meetsafe.papers.stages import stage
from meetsafe.team import ALONE, Team

INTRODUCTION = (
    "Ávila (2025). BLL has a Bayesian last layer and Full only Bayesian layers. Re is mean-field "
    "and MNF multiplicative normalising flows. Cau and Gum are the Cauchy and Gumbel priors."
)


@plain_mode()
def reproduce(
    scale_name: str, output: Path, data_dir: Path, device: torch.device, seed: int, team: Team
) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model and cell."""
    scale, run = SCALES[scale_name], Run(output / "work", {"paper": "bayesian-layers"}, seed, team)
    subjects, setups = Subjects(scale, run, data_dir, device), scale.setups
    cells = cache(partial(Cells, subjects))
    # One rank downloads, so that none reads a file that another is still writing.
    for data in {setup.data for setup in setups} if team.is_main else ():
        subjects.folds(data)
    team.gather(None)
    for title, is_tuned in [("Training models", False), ("Fine-tuning models", True)]:
        stage(team, title, subjects.train, [s for s in setups if scale.is_tuned(s) == is_tuned])
    measured = stage(team, "Attacks and distances", lambda s: cells(s).measurements(), setups)
    pictured = [Setup(*NETWORKS[0], variant) for variant in FIGURES]
    densities = stage(team, "Densities", lambda setup: cells(setup).densities(), pictured)
    if not team.is_main:
        return
    # On one rank and after all else, so that nothing competes with it.
    costs = stage(ALONE, "Timing", lambda setup: float(cells(setup).cost()["ratio"]), setups)
    results = {setup: Result(measured[setup], costs[setup]) for setup in setups}
    about = {"paper": "Bayesian layers", "introduction": INTRODUCTION, "scale": scale.name}
    write_report(
        output,
        about | {"seed": seed, "departures": scale.departures},
        tables(results),
        [density_figure(setup.variant, cell) for setup, cell in densities.items()],
        {"models": [setup._asdict() | result.record() for setup, result in results.items()]},
    )
