"""The report's charts, as SVG. Each is narrow enough to be read on a phone."""

from collections.abc import Mapping
from typing import Any, Final

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from meetsafe.auditing.findings import Findings
from meetsafe.auditing.metrics import roc
from meetsafe.auditing.outcomes import Outcome
from meetsafe.auditing.reliability import BINS, Calibration
from meetsafe.auditing.report.charts import BLUE, GREEN, GREY, RED, new_axes, svg
from meetsafe.ops.squeezers import LEVELS

WIDTH, MAX_DOTS, FAR = 4.4, 300, 5
MOST_CURVES = 6
# The ROC chart's false alarms are on a linear scale up to here, and a logarithmic one beyond.
LINEAR_UP_TO, ALARM_TICKS = 0.01, (0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
# A bin with fewer images is drawn faint, and off the line.
FEWEST_IN_BIN = 10
POINT: Final = ("count", "claimed", "observed")


def _scores(outcome: Outcome) -> Tensor:
    return outcome.score[outcome.fooled & outcome.sampled]


def _drawn(findings: Findings) -> list[Outcome]:
    return [o for o in findings.rows if len(_scores(o)) and o.trial.budget.quantised]


def _with_legend(axes: Axes, columns: int) -> bytes:
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(frameon=False, fontsize=9, ncols=columns, loc="outside upper center")
    return svg(axes)


def roc_axes(findings: Findings) -> Axes:
    """Draw the ROC curves of the attacks that evade most, each with the guard's real point."""

    def evasion(outcome: Outcome) -> float:
        return float(outcome.evaded[outcome.sampled].float().mean())

    axes = new_axes(WIDTH, 3.8)
    alarms = float(findings.clean.flagged[findings.flaggable].double().mean())
    worst = sorted(_drawn(findings), key=evasion, reverse=True)[:MOST_CURVES]
    for outcome, colour in zip(worst, mpl.color_sequences["tab10"], strict=False):
        curve = roc(findings.clean_scores, _scores(outcome))
        style = "--" if outcome.trial.knows_guard else "-"
        axes.plot(*curve, style, color=colour, label=outcome.trial.name, linewidth=1.4)
        caught = float(outcome.flagged[outcome.fooled & outcome.sampled].double().mean())
        axes.scatter(alarms, caught, color=colour, zorder=3, clip_on=False)
    axes.axvline(alarms, color=GREY, linestyle=":")
    axes.set_xscale("symlog", linthresh=LINEAR_UP_TO, linscale=0.3)
    axes.set_xticks(ALARM_TICKS, [f"{tick:.0%}" for tick in ALARM_TICKS], fontsize=9)
    axes.minorticks_off()
    label = f"False alarms; the guard runs at {alarms:.1%}"
    axes.set(xlabel=label, ylabel="Caught", xlim=(0, 1), ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def roc_curves(findings: Findings) -> bytes:
    return _with_legend(roc_axes(findings), 2)


def evasion_against_budget(summary: Mapping[str, Any]) -> bytes:
    axes, is_linf = new_axes(WIDTH, 3.8), summary["threat"]["norm"] == "linf"
    curve = summary["curve"]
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
    axes.set(xlabel=unit, ylabel="Evasion", xlim=(0, None), ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _with_legend(axes, 2)


def reliability_diagram(calibration: Calibration, claim: str, outcome: str) -> bytes:
    axes, bins = new_axes(WIDTH, 3.2), calibration["bins"]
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
    return _with_legend(axes, 2)


def score_distributions(findings: Findings) -> bytes:
    rows = [("clean", findings.clean_scores, GREEN)] + [
        (o.trial.name, _scores(o), RED if o.trial.knows_guard else BLUE) for o in _drawn(findings)
    ]
    axes, jitter = new_axes(WIDTH, 0.8 + 0.24 * len(rows)), np.random.default_rng(0)
    for place, (_, scores, colour) in enumerate(rows):
        dots = scores[:MAX_DOTS].numpy()
        heights = place + jitter.uniform(-0.3, 0.3, len(dots))
        axes.scatter(dots, heights, s=9, color=colour, alpha=0.45, linewidths=0)
    axes.axvline(findings.guard.calibration.threshold, color="black", linewidth=1)
    usual = max(1.0, float(findings.guard.calibration.scores.abs().quantile(0.99)))
    if axes.get_xlim()[1] > FAR * usual:
        # Linear over the clean scores and logarithmic beyond, where some attacks land.
        axes.set_xscale("symlog", linthresh=usual)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows], fontsize=9)
    axes.set(xlabel="Score", ylim=(len(rows) - 0.5, -0.5))
    return svg(axes)
