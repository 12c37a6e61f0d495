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


@click.command(cls=SharedCommand)
@click.argument("paper", type=click.Choice(["meetsafe", "bayesian-layers"]))
@click.option(
    "--scale",
    type=click.Choice(["smoke", "small", "paper"]),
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
    """Rerun a paper, and set our figures beside its own.

    Finished cells are kept, so the same command resumes, and in the MeetSafe paper's tables a
    detector or attack added with --plugin costs only its own cells.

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
