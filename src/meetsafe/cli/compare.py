from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.classes import class_names_option, harmless_option
from meetsafe.cli.options import (
    EPS_HELP,
    MODEL_HELP,
    backbone_option,
    exact_option,
    given,
    model_options,
    norm_choice,
    output_option,
    seed_option,
)
from meetsafe.cli.settings import typed_settings
from meetsafe.cli.terminal import (
    ERROR_STATUS,
    SharedCommand,
    printable,
    results,
    results_lost,
    say,
    team,
)
from meetsafe.detection.registry import DETECTORS
from meetsafe.support.choices import EFFORTS


def _chosen(text: str) -> str | tuple[str, dict[str, Any]]:
    """Read NAME, or NAME:OPTION=VALUE:OPTION=VALUE."""
    name, *pairs = text.strip().split(":")
    if not all("=" in pair for pair in pairs):
        raise ValueError(f"write a detector's options as NAME:OPTION=VALUE, not {text!r}")
    settings = {key.replace("-", "_"): v for key, _, v in (pair.partition("=") for pair in pairs)}
    return (name, typed_settings(DETECTORS, name, settings)) if settings else name


@click.command(cls=SharedCommand, epilog=MODEL_HELP)
@click.argument("model")
@click.argument("clean", type=click.Path(exists=True, path_type=Path))
@click.argument("test", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--detectors",
    metavar="NAMES",
    multiple=True,
    help="Names with commas, as default,meetsafe,meetsafe:components=16.  [default: all]",
)
@click.option("--norm", type=norm_choice, default="linf")
@click.option("--eps", required=True, help=EPS_HELP)
@output_option("A file to write: .html, .json or .csv.")
@click.option("--format", "form", type=click.Choice(["table", "json", "csv"]), default="table")
@click.option("--alarm-rate", default="5%", help="The share of clean images that may be flagged.")
@click.option("--effort", type=click.Choice(EFFORTS), default="default")
@click.option("--count", type=int, help="Images to attack.  [default: by effort and image size]")
@backbone_option("As for fit. Only the default detector gets one.")
@click.option(
    "--work-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keeps finished parts for later runs.  [default: .meetsafe-compare, until it is done]",
)
@class_names_option
@harmless_option
@exact_option
@model_options
@seed_option
def compare(
    model: str,
    clean: Path,
    test: Path,
    detectors: tuple[str, ...],
    output: Path | None,
    form: str,
    work_dir: Path | None,
    **options: Any,
) -> None:
    """Fit several detectors to MODEL, attack them all alike, and rank them.

    Each is fitted on CLEAN and tested on TEST. These are folders or .npz files of different clean
    images that the model never trained on. After an interruption, the same command resumes. If a
    detector fails, the others are still ranked, and the exit status is 2.

    \b
    Example:
      meetsafe compare net.py:build clean/ unseen/ --eps 8/255 -o comparison.html
    """
    from meetsafe.comparing.result import comparison_kind
    from meetsafe.support.storage import check_replaceable

    if output is not None:
        check_replaceable(output, comparison_kind(output))
    found = meetsafe.compare(
        model,
        clean,
        test,
        detectors=[_chosen(each) for text in detectors for each in text.split(",")] or None,
        work_dir=work_dir or (output or Path("comparison")).with_name(".meetsafe-compare"),
        team=team(),
        **given(options),
    )
    if not team().is_main:
        return
    if output is not None:
        found.save(output)
        click.echo(f"Wrote {printable(output)}", err=True)
    text = {"table": found.__repr__, "json": found.to_json, "csv": found.to_csv}[form]()
    say("\n".join(map(printable, text.splitlines())))
    results().flush()
    if found.failures:
        raise click.exceptions.Exit(ERROR_STATUS)
    if work_dir is None and (output is not None or not results_lost()):
        found.discard_work()
