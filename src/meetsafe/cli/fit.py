from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.classes import class_names_option, harmless_option
from meetsafe.cli.options import (
    MODEL_HELP,
    RegistryOption,
    backbone_option,
    exact_option,
    given,
    model_options,
    new_sentinel_options,
    output_option,
    seed_option,
    set_option,
)
from meetsafe.cli.settings import typed_settings
from meetsafe.cli.terminal import Command, printable, say
from meetsafe.detection.registry import DETECTORS


@click.command(cls=Command, epilog=MODEL_HELP)
@click.argument("model")
@click.argument("clean", type=click.Path(exists=True, path_type=Path))
@output_option("The guard file to write.", required=True)
@click.option("--alarm-rate", default="5%", help="The share of clean images that may be flagged.")
@click.option("--detector", cls=RegistryOption, registry=DETECTORS, default="default")
@click.option("--layer", multiple=True, help="A layer for the detector to read. May be repeated.")
@set_option("detector", "components=16")
@backbone_option(
    "A pretrained network to build a sentinel on: auto, none, a model name or a local folder."
)
@new_sentinel_options
@click.option("--smoothing", type=float, help="Noise for the sentinel.  [default: as hardened]")
@class_names_option
@harmless_option
@exact_option
@model_options
@seed_option
def fit(model: str, clean: Path, output: Path, settings: dict[str, Any], **options: Any) -> None:
    """Build a guard for MODEL from CLEAN images.

    CLEAN is a folder or an archive of images that the model never trained on, from the source
    that it will see in use. A few hundred are enough, and no labels are needed.

    \b
    Example:
      meetsafe fit timm:resnet18.a1_in1k photos/ -o guard.safetensors --alarm-rate 5%
    """
    from meetsafe.guard.file import KIND
    from meetsafe.support.storage import check_replaceable

    check_replaceable(output, KIND)
    settings = typed_settings(DETECTORS, options["detector"], settings)
    guard = meetsafe.fit(model, clean, verbose=False, **given(options) | settings)
    guard.save(output)
    say(guard.summary())
    say(f"Wrote {printable(output)}")
