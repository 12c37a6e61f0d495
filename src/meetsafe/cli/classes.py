"""The options that name classes."""

import csv
from pathlib import Path

import click


def _listed(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    """Read names that are separated by commas, or a text file with one name on each line."""
    if len(given) == 1 and given[0].lower().endswith(".txt"):
        path = click.Path(exists=True, dir_okay=False).convert(given[0], param, ctx)
        names = Path(str(path)).read_text(encoding="utf-8-sig").splitlines()
    else:
        names = [name for row in csv.reader(given, skipinitialspace=True) for name in row]
    return [name.strip() for name in names if name.strip()] if given else None


class_names_option = click.option(
    "--class-names",
    multiple=True,
    callback=_listed,
    help="The model's classes in order, as ok,weapon,nudity or a .txt file with one on each line.",
)
harmless_option = click.option(
    "--harmless",
    multiple=True,
    callback=_listed,
    help="The classes that a filter lets through, by name or index. Only these are defended.",
)
