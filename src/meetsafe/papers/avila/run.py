"""The stages of the reproduction, from the data sets to the report."""

from functools import cache, partial
from pathlib import Path

import torch

from meetsafe.models.classifier import plain_mode
from meetsafe.papers.avila.cells import Cells
from meetsafe.papers.avila.figures import FIGURES, density_figure
from meetsafe.papers.avila.models import Models
from meetsafe.papers.avila.results import Result
from meetsafe.papers.avila.scales import NETWORKS, SCALES, Setup
from meetsafe.papers.avila.tables import tables
from meetsafe.papers.base import Reproduction
from meetsafe.papers.report import write_report
from meetsafe.team import Team

INTRODUCTION = (
    "Ávila et al. (2025). BLL has a Bayesian last layer and Full only Bayesian layers. Re is "
    "mean-field and MNF multiplicative normalising flows. Cau and Gum are the Cauchy and Gumbel "
    "priors."
)


@plain_mode()
def reproduce(
    scale_name: str, output: Path, data_dir: Path, device: torch.device, seed: int, team: Team
) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model and cell."""
    scale = SCALES[scale_name]
    job = Reproduction("bayesian-layers", scale, output, data_dir, device, seed, team)
    setups, models = scale.setups, cache(partial(Models, job))
    cells = cache(lambda setup: Cells(models(setup.data), setup))
    job.download({setup.data for setup in setups})
    for title, is_tuned in [("Training models", False), ("Fine-tuning models", True)]:
        chosen = [setup for setup in setups if scale.is_tuned(setup) == is_tuned]
        job.stage(title, lambda setup: models(setup.data).train(setup), chosen)
    measured = job.stage("Attacks and distances", lambda s: cells(s).measurements(), setups)
    pictured = [Setup(*NETWORKS[0], variant) for variant in FIGURES]
    densities = job.stage("Densities", lambda setup: cells(setup).densities(), pictured)
    if not team.is_main:
        return
    costs = job.stage("Timing", lambda s: float(cells(s).cost()["ratio"]), setups, alone=True)
    results = {setup: Result(measured[setup], costs[setup]) for setup in setups}
    figures = [density_figure(setup.variant, cell) for setup, cell in densities.items()]
    summary = {"models": [setup._asdict() | result.record() for setup, result in results.items()]}
    about = job.about("Bayesian layers", INTRODUCTION)
    write_report(output, about, tables(results), figures, summary)
