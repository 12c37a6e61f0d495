from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import guard_options, output_option
from meetsafe.cli.terminal import Command, printable, say


@click.command(cls=Command)
@click.argument("guard_file", metavar="GUARD", type=Path)
@output_option("The .onnx file to write.", required=True)
@click.option(
    "--check",
    "images",
    type=click.Path(exists=True, path_type=Path),
    help="Images of yours on which the graph must also agree with the guard.",
)
@guard_options
def export(guard_file: Path, output: Path, images: Path | None, **options: Any) -> None:
    """Write the model and its guard as one ONNX graph.

    Its input is float32, (N, C, H, W), in [0, 1]. Its outputs are label, flagged, p_value and
    score. It is checked in ONNX Runtime before it is written.

    \b
    Example:
      meetsafe export guard.safetensors -o guard.onnx
    """
    from meetsafe.support.storage import check_replaceable

    check_replaceable(output, "ONNX export")
    from meetsafe.guard.core import judge_of

    guard = meetsafe.load(guard_file, **options)
    meetsafe.export(guard, output, images)
    shape = ", ".join(map(str, judge_of(guard).scorer.classifier.geometry.shape))
    say(f"Wrote {printable(output)}, which takes images shaped (N, {shape}).")
