import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import click

import meetsafe
from meetsafe.cli.options import exact_option, guard_options
from meetsafe.cli.rows import WRITERS, Row
from meetsafe.cli.startup import quick_imports
from meetsafe.cli.terminal import ERROR_STATUS, SharedCommand, results, results_lost, team

# Making a faster copy of the model takes about as long as judging this many images without it.
FEW_IMAGES = 16


def _are_few(paths: Sequence[Path]) -> bool:
    from meetsafe.data.opening import claimed_size
    from meetsafe.data.sources.paths import holds_many

    entries = chain.from_iterable(path.rglob("*") if path.is_dir() else [path] for path in paths)
    first = list(islice(entries, FEW_IMAGES + 1))
    # A pipe can be read only once, so only regular files are opened here.
    files = [path for path in first if path.is_file()]
    if len(first) > FEW_IMAGES or any(map(holds_many, files)):
        return False
    return sum(claimed_size(path)[1] for path in files) <= FEW_IMAGES


def _rows(guard: "meetsafe.Guard", paths: Sequence[Path]) -> Iterator[Row]:
    """Yield a row for each image, and one error row for a folder or archive that fails."""
    from meetsafe.data.sources.paths import holds_many
    from meetsafe.guard.core import judge_of
    from meetsafe.guard.drift import Drift
    from meetsafe.guard.scanning import scan

    judge = judge_of(guard)
    drift = Drift(judge.scorer.calibration, judge.scorer.harmless)
    for many, group in groupby(paths, holds_many):
        for images in group if many else [list(group)]:
            try:
                yield from scan(judge, images, team(), drift)
            except ValueError as error:
                if not many:
                    raise
                yield {"file": str(images), "error": str(error).removeprefix(f"{images}: ")}


@click.command(cls=SharedCommand)
@click.argument("guard_file", metavar="GUARD", type=Path)
@click.argument("images", nargs=-1, required=True, type=Path)
@click.option("--format", "form", type=click.Choice(list(WRITERS)), default="table")
@exact_option
@guard_options
def scan(guard_file: Path, images: tuple[Path, ...], form: str, **options: Any) -> None:
    """Classify IMAGES and flag those that look attacked.

    IMAGES are files, folders, zip or tar archives, or .parquet or .npz files. Each flagged image
    comes with the signal that fired. The exit status is 0 if nothing is flagged, 1 if something
    is, and 2 after any error.

    \b
    Example:
      meetsafe scan guard.safetensors uploads/ --format jsonl > verdicts.jsonl
    """
    with quick_imports():
        options["exact"] |= _are_few(images)
        guard, stream = meetsafe.load(guard_file, **options), results()
    write = WRITERS[form](stream)
    counts: Counter[str] = Counter()
    for row in _rows(guard, images):
        counts["errors" if "error" in row else "flagged" if row["flagged"] else "passed"] += 1
        if stream.isatty() and sys.stderr.isatty():
            # Clear the progress bar's line; it is drawn again below the row.
            stream.write("\r\x1b[2K")
        write(row)
        if results_lost():
            raise click.exceptions.Exit(ERROR_STATUS)
    stream.flush()
    if not team().is_main:
        return
    checked = counts["flagged"] + counts["passed"]
    click.echo(
        f"Flagged {counts['flagged']:,} of {checked:,} images; if all are clean, expect about "
        f"{checked * guard.alarm_rate:,.1f}. Errors: {counts['errors']:,}.",
        err=True,
    )
    click.get_current_context().exit(
        ERROR_STATUS if counts["errors"] else int(counts["flagged"] > 0)
    )
