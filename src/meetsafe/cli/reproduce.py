from pathlib import Path

import click

from meetsafe.cli.options import (
    data_dir_option,
    device_option,
    output_option,
    seed_option,
    space_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, say, team
from meetsafe.support.choices import SCALES


@click.command(cls=SharedCommand)
@click.argument("paper", type=click.Choice(["meetsafe", "bayesian-layers"]))
@click.option(
    "--scale",
    type=click.Choice(SCALES),
    default="small",
    help="smoke needs no data; small is for two cores; paper has the exact settings, for GPUs.",
)
@output_option("For the report and finished work.  [default: reproduction/PAPER]", folder=True)
@space_option
@data_dir_option
@device_option
@seed_option
def reproduce(
    paper: str,
    scale: str,
    output: Path | None,
    space: str,
    data_dir: Path,
    device: str | None,
    seed: int,
) -> None:
    """Rerun a paper's experiments, and compare the results with the published ones.

    Finished results are kept, so the same command resumes. For the MeetSafe paper, adding a
    detector or an attack with --plugin computes only the results that are new.

    \b
    Examples:
      meetsafe reproduce meetsafe --scale small --data-dir data/
      meetsafe reproduce bayesian-layers --scale smoke
    """
    from meetsafe.models.names import chosen_device
    from meetsafe.papers.avila import run as avila
    from meetsafe.papers.stenhuis import run as stenhuis

    output = output or Path("reproduction", paper)
    if paper == "meetsafe":
        stenhuis.reproduce(scale, output, data_dir, space, chosen_device(device), seed, team())
    else:
        avila.reproduce(scale, output, data_dir, chosen_device(device), seed, team())
    say(f"Wrote report.html, tables.md and results.json in {printable(output)}")
