"""The report as one HTML page that loads nothing from elsewhere."""

import io
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePath
from typing import Any

from torch import Tensor

from meetsafe.auditing import decision
from meetsafe.auditing.findings import Findings
from meetsafe.auditing.report import figures, glossary
from meetsafe.auditing.report.charts import data_url, rendered
from meetsafe.data.geometry import to_picture

GALLERY = ("adaptive", "own copy", "pgd", "square", "augmented", "patch", "corruption")
MOST_EXAMPLES, MOST_CLASSES = 6, 12


def _png(pixels: Tensor) -> str:
    file = io.BytesIO()
    to_picture(pixels if len(pixels) == 3 else pixels[:1]).save(file, "PNG")
    return data_url("png", file.getvalue())


def _gallery(findings: Findings) -> Iterator[dict[str, Any]]:
    """Yield one successful example of each attack in the gallery, each on another image."""
    named, taken = {o.trial.name: o for o in findings.outcomes}, set()
    classes, signals = findings.guard.classes, list(findings.clean.signals)
    for outcome in (named[name] for name in GALLERY if name in named):
        rows = [
            row for row in range(len(outcome.images)) if outcome.fooled[row] and row not in taken
        ]
        for row in rows[:1]:
            taken.add(row)
            change = outcome.images[row] - findings.originals[row]
            gain = 0.5 / max(float(change.abs().max()), 1 / 255)
            yield {
                "attack": outcome.trial.name,
                # A report is passed around, and its reader has no need of the author's folders.
                "name": PurePath(findings.names[row]).name,
                "was": classes.name(int(findings.labels[row])),
                "now": classes.name(int(outcome.label[row])),
                "fired": signals[outcome.signal_index[row]] if outcome.flagged[row] else None,
                "gain": gain,
                "clean": _png(findings.originals[row]),
                "attacked": _png(outcome.images[row]),
                "change": _png(0.5 + gain * change),
            }


def _worst_classes(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    def troubles(row: dict[str, Any]) -> int:
        return int(row["evasion"]["count"] + row["false_alarms"]["count"])

    return sorted(rows, key=troubles, reverse=True)[:MOST_CLASSES]


def render(findings: Findings | None, summary: dict[str, Any]) -> str:
    """Return the page for a summary. The charts of scores and the gallery need its findings."""
    charts = {"budget": figures.evasion_against_budget(summary)}
    if findings is not None:
        charts["scores"] = figures.score_distributions(findings)
        if len(findings.clean_scores):
            charts["roc"] = figures.roc_curves(findings)
    if calibration := summary["calibration"]:
        charts["ece"] = figures.reliability_diagram(calibration["ece"], "Confidence", "Accuracy")
        charts["uce"] = figures.reliability_diagram(calibration["uce"], "Uncertainty", "Error rate")
    return rendered(
        "report.html",
        **summary,
        named={
            key: PurePath(given[0]).name or given[0] for key, given in summary["inputs"].items()
        },
        notes=list(decision.notes(summary)),
        rule=decision.RULE,
        classes=_worst_classes(summary["by_class"]),
        terms=glossary.TERMS,
        about_attack=glossary.about_attack,
        charts={name: data_url("svg+xml", drawing) for name, drawing in charts.items()},
        gallery=findings and list(islice(_gallery(findings), MOST_EXAMPLES)),
    )
