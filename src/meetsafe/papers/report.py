"""The outputs of a reproduction: report.html, tables.md and results.json."""

import csv
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from meetsafe import __version__
from meetsafe.auditing.report.charts import data_url, rendered, svg
from meetsafe.support.storage import write_output

FORMAT_VERSION = 1
# Each file's name and kind.
OUTPUTS = {
    "report.html": "HTML reproduction",
    "tables.md": "Markdown reproduction",
    "results.json": "JSON reproduction",
}


@dataclass(frozen=True)
class Table:
    title: str
    note: str
    headings: list[str]
    rows: list[list[str]]
    is_prose: bool = False

    def markdown(self) -> str:
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        body = (
            "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
        )
        return "\n".join([f"### {self.title}", "", self.note, "", *body, ""])


def beside(ours: float | None, published: str = "") -> str:
    return ("-" if ours is None else f"{ours:.3f}") + (f" ({published})" if published else "")


def chart(axes: Axes, xlabel: str, ylabel: str, **legend: Any) -> bytes:
    """Label a figure, add its legend, and return it as SVG."""
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.legend(**{"frameon": False, "fontsize": 8} | legend)
    return svg(axes)


def published_rows(module_file: str, name: str) -> list[dict[str, str]]:
    """Read a paper's table from the `published` folder beside a module."""
    with (Path(module_file).with_name("published") / f"{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_report(
    output: Path,
    about: Mapping[str, Any],
    tables: Iterable[Table],
    figures: Iterable[tuple[str, bytes]],
    results: Mapping[str, Any],
) -> None:
    """Write the three outputs. `about` comes from `Reproduction.about`."""
    about, made = {"release": __version__, **about}, [table for table in tables if table.rows]
    charts = [(caption, data_url("svg+xml", drawing)) for caption, drawing in figures]
    summary = {"format_version": FORMAT_VERSION, **about, **results}
    texts = (
        rendered("reproduction.html", **about, tables=made, charts=charts),
        "\n".join(table.markdown() for table in made),
        json.dumps(summary, indent=1, allow_nan=False),
    )
    for (name, kind), text in zip(OUTPUTS.items(), texts, strict=True):
        write_output(output / name, kind, text.encode())
