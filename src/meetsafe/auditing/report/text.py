"""The report in a terminal."""

from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from meetsafe.auditing.report.snapshot import Report
from meetsafe.ops.rates import describe

WIDTH = 115
RESULTS = {True: "ok", False: "FAILED", None: "not tested"}
MOST_CONFUSIONS = 5


def _share(measured: dict[str, Any]) -> str:
    if measured["value"] is None:
        return "-"
    counts = f"{measured['count']}/{measured['total']}"
    interval = f"{100 * measured['low']:.0f}-{100 * measured['high']:.0f}"
    return f"{counts} {measured['value']:.0%} ({interval})"


def _area(measured: dict[str, Any]) -> str:
    return (
        "-"
        if measured["value"] is None
        else "{value:.2f} ({low:.2f}-{high:.2f})".format(**measured)
    )


def print_report(report: Report, stream: TextIO) -> None:
    """Print the verdict, the tables of attacks, the checks and the next steps."""
    summary = report.to_dict()
    console = Console(file=stream, width=WIDTH, markup=False, highlight=False, emoji=False)
    console.print(summary["recommendation"], end="\n\n", style="bold")
    console.print(*summary["verdict"], sep="\n")
    console.print(f"\nBudget: {summary['threat']['text']}")
    console.print(f"Clean accuracy: {describe(summary['clean']['accuracy'])}")
    if calibration := summary["calibration"]:
        errors = (f"{name.upper()} {each['error']:.1%}" for name, each in calibration.items())
        console.print(f"Calibration error: {', '.join(errors)}")
    console.print(f"False alarms: {describe(summary['clean']['false_alarms'])}")
    console.print(f"Fooled without the guard: {describe(summary['evasion']['without_guard'])}")
    console.print(
        f"Worst case with 8-bit images: {describe(summary['evasion']['worst_case_8_bit'])}"
    )
    if pairs := summary["confusions"][:MOST_CONFUSIONS]:
        listed = ", ".join("{from} as {to} ({count})".format(**pair) for pair in pairs)
        console.print(f"Most often passed: {listed}")
    beyond = summary["attacks_beyond_budget"]
    for title, rows in {
        "Guard unknown": [row for row in summary["attacks"] if not row["knows_guard"]],
        "Guard known": [row for row in summary["attacks"] if row["knows_guard"]],
        "Beyond the budget": beyond,
    }.items():
        headings = title, "Fooled the model", "Caught", "AUROC", "Wrong and accepted"
        table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for row in rows:
            shares = _share(row["success"]), _share(row["caught"])
            table.add_row(row["name"], *shares, _area(row["auroc"]), _share(row["evasion"]))
        console.print(table)
    console.print(*(f"Budget of {row['name']}: {row['budget']}" for row in beyond), "", sep="\n")
    for check in summary["checks"]:
        console.print(f"{RESULTS[check['passed']]:<10} {check['name']}: {check['detail']}")
    for number, step in enumerate(summary["next_steps"], 1):
        console.print(f"\nNext step {number}: {step['title']}. {step['reason']}")
        for command in step["commands"]:
            # A command that was wrapped could not be pasted.
            console.print(f"  {command}", soft_wrap=True)
