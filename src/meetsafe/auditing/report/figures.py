"""The report's charts, as SVG."""

from typing import Any, Final

import matplotlib as mpl
import numpy as np
from matplotlib.ticker import PercentFormatter

from meetsafe.auditing.findings import Findings
from meetsafe.auditing.metrics import roc
from meetsafe.auditing.outcomes import Outcome
from meetsafe.auditing.reliability import BINS, Calibration
from meetsafe.auditing.report.charts import BLUE, GREEN, GREY, RED, new_axes, svg
from meetsafe.ops.squeezers import LEVELS

MAX_DOTS, FAR = 300, 5
# A bin with fewer images is drawn faint, and off the line.
FEWEST_IN_BIN = 10
POINT: Final = ("count", "claimed", "observed")


def _drawn(findings: Findings) -> list[Outcome]:
    return [o for o in findings.rows if o.fooled.any() and o.trial.budget.quantised]


def roc_curves(findings: Findings) -> bytes:
    axes = new_axes(5.6, 3.8)
    axes.set_prop_cycle(color=mpl.color_sequences["tab20"])
    for outcome in _drawn(findings):
        alarms, caught = roc(findings.clean.score, outcome.score[outcome.fooled])
        style: dict[str, Any] = {"linestyle": "--"} if outcome.trial.knows_guard else {}
        if outcome.trial.name == "adaptive":
            style["color"] = "black"
        axes.plot(alarms, caught, label=outcome.trial.name, linewidth=1.4, **style)
    axes.axvline(findings.guard.alarm_rate, color=GREY, linestyle=":", label="alarm rate")
    axes.set(xlabel="False alarms", ylabel="Caught", xlim=(-0.01, 1), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(
        frameon=False, fontsize=8, labelspacing=0.2, loc="upper left", bbox_to_anchor=(1, 1)
    )
    return svg(axes)


def evasion_against_budget(findings: Findings, curve: list[dict[str, Any]]) -> bytes:
    axes, is_linf = new_axes(5.6, 3.8), findings.budget.norm == "linf"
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
    return svg(axes)


def reliability_diagram(calibration: Calibration, claim: str, outcome: str) -> bytes:
    axes, bins = new_axes(5.6, 3.4), calibration["bins"]
    counts, claimed, observed = (np.array([b[key] for b in bins]) for key in POINT)
    shares, solid = counts / counts.sum(), counts >= FEWEST_IN_BIN
    lows, width = [b["low"] for b in bins], 0.94 / BINS
    axes.bar(lows, shares, width, align="edge", color=GREY, alpha=0.25, label="Share of images")
    axes.plot([0, 1], [0, 1], ":", color=GREY, label="Calibrated")
    axes.plot(claimed[solid], observed[solid], "o-", color=BLUE, markersize=4, label="This model")
    axes.plot(claimed[~solid], observed[~solid], "o", color=BLUE, markersize=3, alpha=0.3)
    axes.set(xlabel=claim, ylabel=outcome, xlim=(0, 1.01), ylim=(0, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=8, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return svg(axes)


def score_distributions(findings: Findings) -> bytes:
    rows = [("clean", findings.clean.score, GREEN)] + [
        (o.trial.name, o.score[o.fooled], RED if o.trial.knows_guard else BLUE)
        for o in _drawn(findings)
    ]
    axes, jitter = new_axes(11.2, 0.9 + 0.3 * len(rows)), np.random.default_rng(0)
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
    return svg(axes)
