"""The report's charts, as SVG."""

import io
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from meetsafe.evaluation.findings import Findings
from meetsafe.evaluation.metrics import roc
from meetsafe.evaluation.outcomes import Outcome
from meetsafe.ops.squeezers import LEVELS

GREY, BLUE, RED, GREEN = "#6b7280", "#2563a8", "#c2410c", "#1b6b3a"
MAX_DOTS, FAR = 300, 5


def _axes(width: float, height: float) -> Axes:
    axes = Figure((width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return axes


def _svg(axes: Axes) -> bytes:
    drawing = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "meetsafe"}):
        axes.figure.figure.savefig(drawing, format="svg", metadata={"Date": None})
    return drawing.getvalue()


def _drawn(findings: Findings) -> list[Outcome]:
    return [o for o in findings.rows if o.fooled.any() and o.trial.budget.quantised]


def roc_curves(findings: Findings) -> bytes:
    axes = _axes(5.6, 3.8)
    for outcome in _drawn(findings):
        alarms, caught = roc(findings.clean.score, outcome.score[outcome.fooled])
        style: dict[str, Any] = {"linestyle": "--"} if outcome.trial.aware else {}
        if outcome.trial.name == "adaptive":
            style["color"] = "black"
        axes.plot(alarms, caught, label=outcome.trial.name, linewidth=1.4, **style)
    axes.axvline(findings.guard.alarm_rate, color=GREY, linestyle=":", label="alarm rate")
    axes.set(xlabel="False alarms", ylabel="Caught", xlim=(-0.01, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return _svg(axes)


def evasion_against_budget(findings: Findings, curve: list[dict[str, Any]]) -> bytes:
    axes, is_linf = _axes(5.6, 3.8), findings.budget.norm == "linf"
    budgets = [point["eps"] * (LEVELS if is_linf else 1) for point in curve]
    for key, label, colour in [
        ("without_guard", "No guard", GREY),
        ("worst_case", "Guard known", RED),
        ("unaware", "Guard unknown", BLUE),
    ]:
        value, low, high = ([p[key][part] for p in curve] for part in ("value", "low", "high"))
        axes.plot(budgets, value, "o-", color=colour, label=label, markersize=4)
        axes.fill_between(budgets, low, high, color=colour, alpha=0.12, linewidth=0)
    unit = "l-infinity budget, in grey levels" if is_linf else "l2 budget"
    axes.set(xlabel=unit, ylabel="Wrong and accepted", xlim=(0, None), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return _svg(axes)


def score_distributions(findings: Findings) -> bytes:
    rows = [("clean", findings.clean.score, GREEN)] + [
        (o.trial.name, o.score[o.fooled], RED if o.trial.aware else BLUE) for o in _drawn(findings)
    ]
    axes, jitter = _axes(11.2, 0.9 + 0.3 * len(rows)), np.random.default_rng(0)
    for place, (_, scores, colour) in enumerate(rows):
        dots = scores[:MAX_DOTS].numpy()
        heights = place + jitter.uniform(-0.3, 0.3, len(dots))
        axes.scatter(dots, heights, s=9, color=colour, alpha=0.45, linewidths=0)
    axes.axvline(findings.guard.threshold, color="black", linewidth=1)
    usual = max(1.0, float(findings.clean.score.abs().quantile(0.99)))
    if axes.get_xlim()[1] > FAR * usual:
        # Linear over the clean scores and logarithmic beyond, where some attacks land.
        axes.set_xscale("symlog", linthresh=usual)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    axes.set(xlabel="Score; images right of the line are flagged", ylim=(len(rows) - 0.5, -0.5))
    return _svg(axes)
