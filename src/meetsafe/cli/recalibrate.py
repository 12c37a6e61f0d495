from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import exact_option, guard_options, output_option
from meetsafe.cli.terminal import Command, printable, say


@click.command(cls=Command)
@click.argument("guard_file", metavar="GUARD", type=Path)
@click.argument("clean", type=click.Path(exists=True, path_type=Path))
@output_option("The guard file to write; it may be GUARD.", required=True)
@click.option("--alarm-rate", help="A new rate, such as 5%.  [default: the guard's]")
@click.option("--force", is_flag=True, help="Go on even if the guard flags far too many of them.")
@exact_option
@guard_options
def recalibrate(
    guard_file: Path, clean: Path, output: Path, alarm_rate: str | None, force: bool, **options: Any
) -> None:
    """Adapt a guard to CLEAN images from a new camera or source.

    An attack looks like drift too. Never recalibrate on images that an attacker could have sent:
    the guard would learn to pass them.

    \b
    Example:
      meetsafe recalibrate guard.safetensors new-camera/ -o guard.safetensors
    """
    from meetsafe.guard.file import KIND
    from meetsafe.support.storage import check_replaceable

    check_replaceable(output, KIND)
    forced: dict[str, Any] = {"force": True} if force else {}
    guard = meetsafe.load(guard_file, **options).recalibrate(clean, alarm_rate, **forced)
    guard.save(output)
    say(guard.summary())
    say(f"Wrote {printable(output)}")
