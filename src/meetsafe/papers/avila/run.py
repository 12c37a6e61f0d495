"""The stages of the reproduction, from the data sets to the report."""

from functools import cache, partial

from meetsafe.comparing.cells import stage
from meetsafe.models.classifier import plain_mode
from meetsafe.papers.avila.cells import Cells
from meetsafe.papers.avila.claims import claims
from meetsafe.papers.avila.figures import FIGURES, density_figure
from meetsafe.papers.avila.models import Models
from meetsafe.papers.avila.results import Result
from meetsafe.papers.avila.scales import DETERMINISTIC, NETWORKS, Scale, Setup
from meetsafe.papers.avila.tables import tables
from meetsafe.papers.base import Reproduction
from meetsafe.papers.claims import claims_table
from meetsafe.papers.report import write_report
from meetsafe.team import ALONE

INTRODUCTION = (
    "Ávila et al. (2025). BLL has a Bayesian last layer and Full only Bayesian layers. Re is "
    "mean-field and MNF multiplicative normalising flows. Cau and Gum are the Cauchy and Gumbel "
    "priors."
)


@plain_mode()
def reproduce(job: Reproduction[Scale]) -> None:
    """Write report.html, tables.md and results.json. `work` keeps every model and cell."""
    scale, team, models = job.scale, job.team, cache(partial(Models, job))
    setups = [Setup(*row) for row in job.trained] or scale.setups
    for setup in setups:
        if setup.deterministic not in setups:
            raise ValueError(
                f"{setup} needs a network to be compared with; add "
                f"--model {setup.data}/{setup.network} {DETERMINISTIC} MODEL"
            )
    cells = cache(lambda setup: Cells(models(setup.data), setup))
    job.download({setup.data for setup in setups})
    for title, is_tuned in [] if job.trained else [("Training", False), ("Fine-tuning", True)]:
        chosen = [setup for setup in setups if scale.is_tuned(setup) == is_tuned]
        stage(f"{title} models", lambda setup: models(setup.data).train(setup), chosen, team)
    measured = stage("Attacks and distances", lambda s: cells(s).measurements(), setups, team)
    pictured = [each for v in FIGURES if (each := Setup(*NETWORKS[0], v)) in setups]
    densities = stage("Densities", lambda setup: cells(setup).densities(), pictured, team)
    if not team.is_main:
        return
    costs = stage("Timing", lambda setup: float(cells(setup).cost()["ratio"]), setups, ALONE)
    results = {s: Result(measured[s], costs[s], cells(s).deviation()) for s in setups}
    figures = [density_figure(setup.variant, cell) for setup, cell in densities.items()]
    verdicts = [claim.record() for claim in claims(results, densities)]
    records = [setup._asdict() | result.record() for setup, result in results.items()]
    write_report(
        job.output,
        job.about("Bayesian layers", INTRODUCTION),
        [claims_table(verdicts), *tables(results)],
        figures,
        {"models": records, "claims": verdicts},
    )
