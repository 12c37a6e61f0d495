from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.classes import class_names_option, harmless_option
from meetsafe.cli.options import (
    EPS_HELP,
    MODEL_HELP,
    backbone_option,
    given,
    model_options,
    norm_choice,
    output_option,
    parse_size,
    seed_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, say, team


@click.command(cls=SharedCommand, epilog=MODEL_HELP)
@click.argument("model")
@click.argument("clean", type=click.Path(exists=True, path_type=Path))
@output_option("The sentinel to write, or to resume.", required=True)
@click.option("--norm", type=norm_choice, default="linf")
@click.option("--eps", required=True, help=EPS_HELP)
@click.option("--time", default="30m", help="How long it may take, as 90s, 20m or 1h30m.")
@backbone_option("A pretrained network to fine-tune: auto, none, a timm name or a local folder.")
@class_names_option
@harmless_option
@click.option("--smoothing", default=0.0, help="Noise to train under, for `audit --certify`.")
@click.option("--epochs", default=200, help="Stop after this many, even with time left.")
@click.option("--width", type=float, help="Scales a network with no backbone.  [default: by time]")
@click.option(
    "--sentinel-size", callback=parse_size, help="Its input.  [default: by time and images]"
)
@model_options
@seed_option
def harden(model: str, clean: Path, output: Path, **options: Any) -> None:
    """Train a sentinel: a robust model that backs up a guard.

    A guard needs one to resist an attacker who knows how the guard works.

    CLEAN is a folder or an archive with as many images as you have; MODEL's training images will
    do. MODEL labels them, and is left as it is. Rerun the command to resume it.

    \b
    Example:
      meetsafe harden net.py:build train/ --norm l2 --eps 0.5 --time 1h -o sentinel.safetensors
      meetsafe fit net.py:build clean/ --sentinel sentinel.safetensors -o guard.safetensors
    """
    from meetsafe.models.checkpoints import KIND
    from meetsafe.support.storage import check_replaceable

    check_replaceable(output, KIND)
    hardened = meetsafe.harden(model, clean, output, team=team(), **given(options))
    say(repr(hardened))
    advice = "; give it to `meetsafe fit` with --sentinel" if hardened.is_useful else ""
    say(f"Wrote {printable(output)}{advice}")
