"""The `meetsafe` command. PyTorch is imported only once a command runs."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from meetsafe import __version__
from meetsafe.cli.attack import attack
from meetsafe.cli.audit import audit
from meetsafe.cli.compare import compare
from meetsafe.cli.demo import demo
from meetsafe.cli.export import export
from meetsafe.cli.fit import fit
from meetsafe.cli.harden import harden
from meetsafe.cli.recalibrate import recalibrate
from meetsafe.cli.reproduce import reproduce
from meetsafe.cli.scan import scan
from meetsafe.cli.serve import serve
from meetsafe.cli.terminal import Commands
from meetsafe.cli.train import train


@click.group(
    cls=Commands,
    commands=[
        demo,
        fit,
        scan,
        audit,
        compare,
        attack,
        harden,
        recalibrate,
        serve,
        export,
        train,
        reproduce,
    ],
)
@click.version_option(__version__)
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file of yours that adds detectors or attacks. May be repeated.",
)
def main(plugins: tuple[Path, ...]) -> None:
    """Guard a PyTorch image classifier against adversarial images.

    Start with `meetsafe demo`. Then `fit` a guard on your own model and clean images, `scan` new
    images with it, and `audit` it to learn what it is worth. Any error gives exit status 2.
    """
    for plugin in plugins:
        from meetsafe.models.user_code import imported

        with redirect_stdout(sys.stderr), imported(plugin):
            pass
