from pathlib import Path

import click

from meetsafe.cli.options import writable
from meetsafe.cli.terminal import Command, printable, say


@click.command(cls=Command)
@click.option(
    "-o",
    "--output",
    default="meetsafe-demo",
    type=click.Path(file_okay=False, path_type=Path),
    callback=writable,
    help="The folder for what the demo writes.",
)
def demo(output: Path) -> None:
    """Fit, attack and scan on Fashion-MNIST, offline, in under a minute."""
    from meetsafe.demo.run import run

    for line in run(output):
        say(printable(line))
