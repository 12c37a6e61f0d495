"""A comparison in words: its conclusions, and its table for a terminal or a spreadsheet."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

from meetsafe.ops.rates import describe
from meetsafe.support.feedback import short_list

Summary = Mapping[str, Any]

HEADINGS = {
    "Rank": "The place by Caught, and in brackets the ranks that this sample cannot rule out.",
    "Detector": "",
    "Caught": "The share of successful attacks that is flagged, averaged over the attacked images.",
    "Worst attack": "The attack of which it catches least, and how much of it.",
    "False alarms": "The share of clean test images that is flagged.",
    "Evaded, unaware": "The share of images on which any attack on the bare model gets through.",
    "Evaded, informed": "The same for an attacker who has the whole guard, with any key.",
    "Cost": "The time to classify and judge an image, as a multiple of the bare model's.",
}
ROW_KEYS = ("caught", "false_alarms", "evaded_unaware", "evaded_informed")
BOUNDS = {"": "value", "_low": "low", "_high": "high"}


def share(measured: Summary | None, digits: int = 0) -> str:
    """Write a share with its 95% interval, as in `61% (50-72)`."""
    if measured is None or measured["value"] is None:
        return "-"
    value, low, high = (f"{100 * measured[bound]:.{digits}f}" for bound in BOUNDS.values())
    return f"{value}% ({low}-{high})"


def table_rows(summary: Summary) -> Iterator[list[str]]:
    """Yield the cells under `HEADINGS` for each ranked detector."""
    for row in summary["ranking"]:
        rank, worst, cost = row["rank"], row["worst_attack"], row["cost"]
        possible = f" ({rank['low']}-{rank['high']})" * (rank["low"] < rank["high"])
        yield [
            f"{rank['value']}{possible}",
            row["name"],
            share(row["caught"]),
            f"{worst} {row['attacks'][worst]['caught']['value']:.0%}" if worst else "-",
            share(row["false_alarms"], 1),
            share(row["evaded"]["unaware"]),
            share(row["evaded"]["informed"]),
            f"{cost['passes']:.1f}x" if cost else "-",
        ]


def flat_rows(summary: Summary) -> list[dict[str, Any]]:
    """Return a row of plain values for each detector. One that failed has its `error`."""
    ranked = {row["name"]: row for row in summary["ranking"]}
    rows = []
    for name in dict.fromkeys([*ranked, *summary["failures"]]):
        row = ranked.get(name, {})
        row = row | {f"evaded_{who}": each for who, each in row.get("evaded", {}).items()}
        flat: dict[str, Any] = {"detector": name}
        for key in ("rank", *ROW_KEYS):
            flat |= {key + end: (row.get(key) or {}).get(bound) for end, bound in BOUNDS.items()}
        flat["worst_attack"] = row.get("worst_attack")
        flat |= {
            f"cost_{unit}": (row.get("cost") or {}).get(unit) for unit in ("passes", "seconds")
        }
        for attack in (each["name"] for each in summary["attacks"]):
            flat[f"caught: {attack}"] = row["attacks"][attack]["caught"]["value"] if row else None
        rows.append(flat | {"error": summary["failures"].get(name)})
    return rows


def _catches(row: Summary) -> str:
    return f"{row['name']} catches {row['caught']['value']:.0%} of the successful attacks"


def conclusions(summary: Summary) -> Iterator[str]:
    """Yield the sentences that head the table."""
    ranking, bare = summary["ranking"], summary["fooled_without_guard"]
    first, *tied = (row for row in ranking if row["rank"]["low"] == 1)
    if first["caught"]["value"] is None:
        yield "None of the ranked attacks fooled the model, so there is no ranking. Raise eps."
    elif tied:
        yield (
            f"{_catches(first)}, but this sample does not show that it is better than "
            f"{short_list(row['name'] for row in tied)}. A higher count of images may."
        )
    else:
        yield _catches(first) + ", clearly more than any other detector" * (len(ranking) > 1) + "."
    yield f"With no guard, attacks fool the model on {describe(bare)} of the images."
    informed = {row["name"]: found for row in ranking if (found := row["evaded"]["informed"])}
    if informed and bare["count"]:
        least = min(informed, key=lambda name: informed[name]["value"])
        if informed[least]["high"] < bare["low"]:
            yield f"An informed attacker evades {least} least: {describe(informed[least])}."
        else:
            yield (
                "No detector clearly hinders an attacker who knows it. The lowest evasion is "
                f"{describe(informed[least])}."
            )
    if not summary["gradients"]:
        yield (
            "The model gives no gradients, so only attacks that need none were run. An attacker "
            "with a differentiable copy of it would get further."
        )
    for name, error in summary["failures"].items():
        yield f"{name} failed: {error}"


def setting(summary: Summary) -> str:
    """Describe what was run, in a few sentences."""
    accuracy = summary["accuracy"]
    agrees = (
        "is right" if summary["labelled"] else "stands in for the labels, so it counts as right"
    )
    harmless = ", ".join(summary["harmless"])
    return f"Attacks aim at the harmless classes ({harmless}). " * bool(harmless) + (
        f"The budget is {summary['threat']['text']} and the alarm rate "
        f"{100 * summary['alarm_rate']:g}%. Detectors were fitted on {summary['clean_images']:,} "
        f"images. The model {agrees} on {accuracy['count']:,} of {accuracy['total']:,} test "
        f"images, of which {summary['fooled_without_guard']['total']:,} were attacked. Brackets "
        "hold 95% intervals."
    )


def as_text(summary: Summary) -> str:
    """Return the conclusions and the table, with the columns lined up."""
    rows, text = [list(HEADINGS), *table_rows(summary)], io.StringIO()
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(*conclusions(summary), "", sep="\n", file=text)
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip(), file=text)
    return f"{text.getvalue()}\n{setting(summary)}"
