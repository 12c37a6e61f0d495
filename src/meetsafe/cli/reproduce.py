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
@click.argument("paper", type=click.Choice(["meetsafe"]))
@click.option(
    "--scale",
    type=click.Choice(["smoke", "small", "paper"]),
    default="small",
    help="smoke needs no data; small is for two cores; paper has the exact settings, for GPUs.",
)
@output_option("The folder for the report and finished work.", folder=True, default="reproduction")
@space_option
@data_dir_option
@device_option
@seed_option
def reproduce(
    paper: str, scale: str, output: Path, space: str, data_dir: Path, device: str | None, seed: int
) -> None:
    """Rerun a paper, and set our figures beside its own.

    Finished cells are kept, so the same command resumes, and a detector or attack added with
    --plugin costs only its own cells.

    \b
    Example:
      meetsafe reproduce meetsafe --scale small --data-dir data/
    """
    from meetsafe.models.names import chosen_device
    from meetsafe.reproduce import run
    from meetsafe.reproduce.scales import SCALES

    run.reproduce(SCALES[scale], output, data_dir, space, chosen_device(device), seed, team())
    say(f"Wrote report.html, tables.md and results.json in {printable(output)}")
