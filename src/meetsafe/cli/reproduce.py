from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from meetsafe.cli.options import (
    data_dir_option,
    device_option,
    given,
    output_option,
    seed_option,
    space_option,
)
from meetsafe.cli.terminal import SharedCommand, printable, say, team
from meetsafe.detection.registry import DETECTORS
from meetsafe.support.choices import REGIMES, SCALES

if TYPE_CHECKING:
    from meetsafe.papers.base import Trained

Triples = tuple[tuple[str, str, str], ...]

# The white-box attacks are far slower, so they get this many times fewer images.
WHITE_BOX_SHARE = 4


def _trained(models: Triples, weights: Triples) -> dict[tuple[str, str], "Trained"]:
    from meetsafe.papers.base import Trained

    names, files = ({(data, kind): n for data, kind, n in each} for each in (models, weights))
    if len(names) < len(models) or len(files) < len(weights):
        raise ValueError("give one --model, and at most one --weights, for each DATA and KIND")
    for data, kind in files.keys() - names:
        raise ValueError(f"--weights {data} {kind} goes with --model {data} {kind}; add that")
    return {row: Trained(name, files.get(row)) for row, name in names.items()}


@click.command(cls=SharedCommand)
@click.argument("paper", type=click.Choice(["meetsafe", "bayesian-layers"]))
@click.option(
    "--scale",
    type=click.Choice(SCALES),
    default="small",
    help="smoke needs no data; small is for two cores; paper has the exact settings, for GPUs.",
)
@click.option(
    "--model",
    "models",
    nargs=3,
    multiple=True,
    metavar="DATA KIND MODEL",
    help="A trained model to measure. Nothing is then trained. May be repeated.",
)
@click.option(
    "--weights", nargs=3, multiple=True, metavar="DATA KIND FILE", help="Weights for that model."
)
@click.option("--detectors", metavar="NAMES", help="For meetsafe: only these, with commas.")
@click.option("--fitted", type=click.IntRange(80), help="Images to fit on.  [default: by scale]")
@click.option("--count", type=click.IntRange(1), help="Images to attack.  [default: by scale]")
@output_option("For the report and finished work.  [default: reproduction/PAPER]", folder=True)
@space_option
@data_dir_option
@device_option
@seed_option
def reproduce(
    paper: str,
    scale: str,
    models: Triples,
    weights: Triples,
    detectors: str | None,
    fitted: int | None,
    count: int | None,
    output: Path | None,
    space: str,
    data_dir: Path,
    device: str | None,
    seed: int,
) -> None:
    """Rerun a paper's experiments, and say which of its claims hold.

    Finished results are kept, so the same command resumes. For the MeetSafe paper, adding a
    detector or an attack with --plugin computes only the results that are new.

    The KIND of a model is plain, al or rce for the MeetSafe paper. For Bayesian layers it is
    Deterministic, BLLRe, BLLMNF, FullRe or FullMNF.

    \b
    Examples:
      meetsafe reproduce meetsafe --scale small --data-dir data/
      meetsafe reproduce meetsafe --model cifar10 plain net.py:build
      meetsafe reproduce bayesian-layers --scale smoke
    """
    from meetsafe.models.names import chosen_device
    from meetsafe.papers.avila import run as avila
    from meetsafe.papers.avila import scales as avila_scales
    from meetsafe.papers.base import Reproduction, placed
    from meetsafe.papers.stenhuis import run as stenhuis
    from meetsafe.papers.stenhuis import scales as stenhuis_scales

    output, trained = output or Path("reproduction", paper), _trained(models, weights)
    changes: dict[str, Any] = given({"fitted": fitted, "attacked": count})
    where = output, data_dir, chosen_device(device), seed, team()
    if paper == "meetsafe":
        names = detectors and [name.strip() for name in detectors.split(",")]
        for name in names or ():
            DETECTORS.options(name)
        white_box = count and max(1, count // WHITE_BOX_SHARE)
        changes |= given({"space": space, "detectors": names or None, "white_box": white_box})
        rows = placed(trained, stenhuis_scales.PAPER.recipes, REGIMES)
        chosen = replace(stenhuis_scales.SCALES[scale], **changes)
        stenhuis.reproduce(Reproduction(paper, chosen, *where, rows))
    elif detectors is not None:
        raise ValueError("--detectors goes with the meetsafe paper; leave it out")
    else:
        rows = placed(trained, avila_scales.NETWORKS, avila_scales.VARIANTS)
        own = replace(avila_scales.SCALES[scale], **changes)
        avila.reproduce(Reproduction(paper, own, *where, rows))
    say(f"Wrote report.html, tables.md and results.json in {printable(output)}")
