"""The paper's tables, with our figures beside the published ones."""

from collections.abc import Callable, Iterator
from itertools import product

from meetsafe.detection.registry import DETECTORS
from meetsafe.papers.report import Table, beside, published_rows
from meetsafe.papers.stenhuis.methods import ABLATED, NEIGHBOURS, with_neighbours
from meetsafe.papers.stenhuis.results import WHITE_BOX, Results
from meetsafe.papers.stenhuis.scales import Setup

ACCURACY = "Detection accuracy, with the paper's in brackets."

# Computes a figure from a model, the row's attack and the column's name.
Measure = Callable[[Setup, str, str], float | None]


def _published(name: str, title: str, note: str, measure: Measure, extra: list[str]) -> Table:
    """A published table's rows that were run. Its value columns are headed `kind=name`."""
    lines = published_rows(__file__, name)
    keys = [key for key in lines[0] if "=" not in key]
    columns = {key.partition("=")[2]: key for key in lines[0] if "=" in key}
    columns |= {column: "" for column in extra if column not in columns}
    rows = []
    for line in lines:
        setup, attack = Setup(line["data"], line["model"], line["regime"]), line.get("attack", "")
        for each in WHITE_BOX if attack in WHITE_BOX else [attack]:
            ours = {column: measure(setup, each, column) for column in columns}
            if any(value is not None for value in ours.values()):
                # The adaptive attack is ours, so the paper has no figure for it.
                theirs = line if each == attack else {}
                cells = [
                    beside(ours[column], theirs.get(key, "")) for column, key in columns.items()
                ]
                rows.append([(line | {"attack": each})[key] for key in keys] + cells)
    return Table(title, note, [*keys, *columns], rows)


def _worst_misses(results: Results) -> Table:
    rows = []
    for detector in results.detectors:
        worst = [results.worst_miss(setup, detector) for setup in results.models]
        cells = [f"{share:.0%} {attack}" for share, attack in worst]
        rows.append([detector, f"{sum(share for share, _ in worst) / len(worst):.0%}", *cells])
    note = "The share of successful attacks missed at a 10% alarm rate, for the attack missed most."
    headings = ["detector", "mean", *map(str, results.models)]
    return Table("Each detector's worst grey-box attack", note, headings, rows)


def _misses_by_attack(results: Results) -> Table:
    def pooled(detector: str, attack: str) -> str:
        run = [s for s in results.models if attack in results.grey_box(s)]
        rates = [results.missed(setup, detector, attack) for setup in run]
        count, total = sum(r["count"] for r in rates), sum(r["total"] for r in rates)
        return f"{count / total:.0%} of {total}" if total else "-"

    attacks = list(dict.fromkeys(a for setup in results.models for a in results.grey_box(setup)))
    rows = [
        [detector, *(pooled(detector, attack) for attack in attacks)]
        for detector in results.detectors
    ]
    note = "The share of successful attacks missed, over all models together."
    return Table("Misses by grey-box attack", note, ["detector", *attacks], rows)


def _neighbours(results: Results) -> Table:
    rows = []
    names = [name for name in ("lrd", "lof") if (ABLATED, name) in results.verdicts]
    for attack, name in product(("fgsm", "deepfool", "cw"), names):
        found = [results.accuracy(ABLATED, with_neighbours(name, k), attack) for k in NEIGHBOURS]
        rows.append([attack, name, *map(beside, found)])
    note = f"Detection accuracy on {ABLATED}. In the paper LRD is better, and both bend at k = 8."
    headings = ["attack", "detector", *(f"k = {k}" for k in NEIGHBOURS)]
    return Table("LRD against LOF, by k", note, headings, rows)


def tables(results: Results) -> Iterator[Table]:
    def accuracy(setup: Setup, attack: str, detector: str) -> float | None:
        return results.accuracy(setup, detector, attack)

    def loss(setup: Setup, attack: str, detector: str) -> float | None:
        whole, part = accuracy(setup, attack, "meetsafe"), accuracy(setup, attack, detector)
        return None if whole is None or part is None else whole - part

    def of_model(setup: Setup, attack: str, measure: str) -> float | None:
        return results.model_figure(setup, measure)

    ours = ["default", *DETECTORS.added]
    yield _worst_misses(results)
    yield _misses_by_attack(results)
    note = "The share of zero gradients, and accuracy; the paper's are in brackets."
    yield _published("table-1", "Table 1: the classifiers", note, of_model, [])
    for number, title in enumerate(
        ["single detectors", "MeetSafe against baselines", "mixture size", "further results"], 2
    ):
        yield _published(f"table-{number}", f"Table {number}: {title}", ACCURACY, accuracy, ours)
    note = "Accuracy lost without one score, with the paper's in brackets; negative is a gain."
    yield _published("ablation", "One score removed", note, loss, [])
    yield _neighbours(results)
