"""The `meetsafe` command. PyTorch is imported only once a command runs."""

import click

from meetsafe import __version__
from meetsafe.cli.attack import attack
from meetsafe.cli.audit import audit
from meetsafe.cli.demo import demo
from meetsafe.cli.fit import fit
from meetsafe.cli.scan import scan
from meetsafe.cli.terminal import Commands


@click.group(cls=Commands, commands=[demo, fit, scan, audit, attack])
@click.version_option(__version__)
def main() -> None:
    """Guard a PyTorch image classifier against adversarial images.

    Start with `meetsafe demo`. Then `fit` a guard on your own model and clean images, `scan` new
    images with it, and `audit` it to learn what it is worth. Any error gives exit status 2.
    """
