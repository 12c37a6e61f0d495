from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import (
    EPS_HELP,
    exact_option,
    guard_options,
    norm_choice,
    output_option,
    popped_loading,
    seed_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, results, results_lost, say, team
from meetsafe.support.choices import EFFORTS


def _effort(context: click.Context, option: click.Parameter, text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return str(click.Choice(EFFORTS).convert(text, option, context))


@click.command(cls=SharedCommand)
@click.argument("guard_file", metavar="GUARD", type=Path)
@click.argument("images", type=click.Path(exists=True, path_type=Path))
@click.option("--norm", type=norm_choice, default="linf")
@click.option("--eps", required=True, help=EPS_HELP)
@output_option("A report to write: .html, or .json.")
@click.option("--format", "form", type=click.Choice(["table", "json"]), default="table")
@click.option(
    "--effort",
    default="default",
    callback=_effort,
    help=f"{', '.join(EFFORTS)}, or a factor on the default's steps, such as 10.",
)
@click.option("--time", help="Stop after about this long, as 90s, 10m or 1h.")
@click.option("--count", type=int, help="Images to attack.  [default: by effort and image size]")
@click.option("--certify", is_flag=True, help="Prove a bound too; needs a smoothed sentinel.")
@click.option("--transfer-from", metavar="MODEL", help="Also make an attack on this other model.")
@click.option(
    "--max-evasion",
    metavar="RATE",
    help="Exit with 1 unless evasion is shown to be at most this, such as 20%.",
)
@click.option(
    "--work-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Holds finished parts, for resuming.  [default: .meetsafe-audit, beside the report]",
)
@exact_option
@guard_options
@seed_option
def audit(
    guard_file: Path,
    images: Path,
    output: Path | None,
    form: str,
    work_dir: Path | None,
    **options: Any,
) -> None:
    """Attack a guard, and report how many attacked images get past it.

    IMAGES is a folder or an archive of clean images that neither the guard nor the model has
    seen, with labels if you have them. After an interruption, the same command resumes.

    \b
    Example:
      meetsafe audit guard.safetensors photos/ --norm linf --eps 4/255 -o report.html
    """
    from meetsafe.auditing.report.snapshot import report_kind
    from meetsafe.auditing.report.text import print_report
    from meetsafe.support.storage import check_replaceable

    if output is not None:
        check_replaceable(output, report_kind(output))
    loading = popped_loading(options)
    work_dir = work_dir or (output or Path("report")).with_name(".meetsafe-audit")
    guard, names = meetsafe.load(guard_file, **loading), {"guard": guard_file, **loading}
    names.pop("device", None)
    report = meetsafe.audit(
        guard, images, work_dir=work_dir, loaded_from=names, team=team(), **options
    )
    if not team().is_main:
        return
    if output is not None:
        report.save(output)
    if form == "json":
        say(report.to_json())
    else:
        print_report(report, results())
    results().flush()
    if output is not None:
        click.echo(f"Wrote {printable(output)}", err=True)
    elif not results_lost():
        report.discard_work()
    if gate := report.to_dict()["gate"]:
        click.echo(gate["headline"], err=True)
        if not report.passed:
            raise click.exceptions.Exit(1)
