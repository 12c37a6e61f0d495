from pathlib import Path

import click

from meetsafe.cli.options import output_option
from meetsafe.cli.terminal import Command, printable, say


@click.command(cls=Command)
@output_option("The folder for what the demo writes.", folder=True, default="meetsafe-demo")
def demo(output: Path) -> None:
    """Fit, attack, scan and audit on Fashion-MNIST, offline."""
    from meetsafe.cli.demo.run import run

    for line in run(output):
        say(printable(line))
