"""The paper's figures, from our results."""

from collections.abc import Iterator
from typing import Any

from meetsafe.auditing.metrics import roc
from meetsafe.auditing.report.charts import BLUE, GREEN, GREY, RED, new_axes
from meetsafe.comparing.contest import CLEAN
from meetsafe.papers.report import chart
from meetsafe.papers.stenhuis.methods import ABLATED, SCORES
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import Setup

SIZE = 5.6, 3.6
STYLES = {"plain": "-", "al": "--", "rce": ":"}
BOXES: dict[str, Any] = {"widths": 0.3, "showfliers": False, "patch_artist": True}


def _layer_utilities(results: Results) -> bytes:
    axes, pairs = new_axes(*SIZE), list(dict.fromkeys(setup[:2] for setup in results.models))
    for setup, cell in results.models.items():
        style = f"C{pairs.index(setup[:2])}o{STYLES[setup.regime]}"
        axes.plot(cell["layer_utilities"], style, label=str(setup), markersize=3)
    axes.locator_params("x", integer=True)
    legend = {"fontsize": 7, "loc": "center left", "bbox_to_anchor": (1, 0.5)}
    return chart(axes, "Block, from the input", "Layer utility (eq. 5)", **legend)


def _z_scores(results: Results, setup: Setup) -> bytes:
    axes, scores = new_axes(*SIZE), results.models[setup]["z_scores"]
    count = scores.shape[2]
    for side, (label, colour) in enumerate([("Clean", GREEN), ("FGSM", RED)]):
        places = [unit + 0.36 * side - 0.18 for unit in range(count)]
        drawn = axes.boxplot(scores[side].numpy(), positions=places, label=label, **BOXES)
        for box in drawn["boxes"]:
            box.set(facecolor=colour, alpha=0.5)
    axes.set_xticks(range(count), ["most"] * (count // 2) + ["least"] * (count - count // 2))
    return chart(axes, "The units that respond most and least", "Z-score")


def _three_scores(results: Results, setup: Setup) -> bytes:
    axes = new_axes(*SIZE)
    for detector, colour in zip(SCORES, (BLUE, RED, GREEN), strict=True):
        verdicts = results.verdicts[setup, detector]
        for attack, style in [("fgsm", "-"), ("deepfool", "--")]:
            curve = roc(verdicts[CLEAN]["score"], verdicts[attack]["score"])
            axes.plot(*curve, style, color=colour, label=f"{detector}, {attack}")
    return chart(axes, "False alarms", "Flagged")


def _timing(results: Results) -> bytes:
    axes = new_axes(*SIZE)
    for name, colour in [("meetsafe", RED), ("default", BLUE)]:
        timed = {size: cell for size, cell in sorted(results.timings.items()) if name in cell}
        ratios = [cell[name] / cell["bare"] for cell in timed.values()]
        axes.plot(list(timed), ratios, "o-", color=colour, label=name)
    axes.axhline(2.3, color=GREY, linestyle=":", label="the paper's MeetSafe")
    axes.set_ylim(0, None)
    return chart(axes, "Values in an image", "Time over the bare model's")


def figures(results: Results) -> Iterator[tuple[str, bytes]]:
    """Captions, each with its SVG. They show the paper's models, or else the first network."""
    shown = ABLATED if ABLATED in results.models else next(iter(results.models))
    if all((shown, score) in results.verdicts for score in SCORES):
        yield (
            f"Figure 2a: ROC curves of the three scores on {shown}.",
            _three_scores(results, shown),
        )
    yield "Figure 2b: inference time against input size.", _timing(results)
    for regime in ("plain", "al"):
        if (setup := shown._replace(regime=regime)) in results.models:
            yield f"Figures 1b and 4: last-stage Z-scores on {setup}.", _z_scores(results, setup)
    yield "Figure 3: layer utility. The paper's mostly grows with depth.", _layer_utilities(results)
