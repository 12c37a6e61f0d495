"""A comparison as one HTML page that loads nothing from elsewhere."""

from meetsafe.auditing.report.charts import BLUE, RED, data_url, new_axes, rendered, svg
from meetsafe.comparing import text


def _intervals(summary: text.Summary, figures: list[text.Summary | None], colour: str) -> str:
    """Draw each detector's figure with its interval, in the order of the ranking."""
    axes = new_axes(4.6, 0.7 + 0.26 * len(figures))
    for place, found in enumerate(figures):
        if found and found["value"] is not None:
            axes.plot(
                [100 * found["low"], 100 * found["high"]], [place] * 2, color=colour, alpha=0.5
            )
            axes.plot(100 * found["value"], place, "o", color=colour, clip_on=False)
    names = [row["name"] for row in summary["ranking"]]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlim=(0, 100), ylim=(len(names) - 0.5, -0.5), xlabel="Per cent")
    return data_url("svg+xml", svg(axes))


def render(summary: text.Summary) -> str:
    ranking = summary["ranking"]
    charts = {
        "Successful attacks caught. Higher is better.": _intervals(
            summary, [row["caught"] for row in ranking], BLUE
        ),
        "Images on which an informed attacker evades. Lower is better.": _intervals(
            summary, [row["evaded"]["informed"] for row in ranking], RED
        ),
    }
    return rendered(
        "comparison.html",
        **summary,
        conclusions=list(text.conclusions(summary)),
        setting=text.setting(summary),
        headings=text.HEADINGS,
        rows=list(text.table_rows(summary)),
        share=text.share,
        charts=charts,
    )
