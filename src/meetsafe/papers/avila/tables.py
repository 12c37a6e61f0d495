"""Tables B1 to B5 beside the published ones, and the per-image tables that the paper lacks."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from meetsafe.papers.avila.cells import CLEAN, FEATURES
from meetsafe.papers.avila.results import COLUMNS, GUARD, Result
from meetsafe.papers.avila.scales import DETERMINISTIC, NETWORKS, VARIANTS, Setup
from meetsafe.papers.report import Table, beside, published_rows

Results = Mapping[Setup, Result]


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _published(results: Results, number: int, pair: tuple[str, str], subject: str) -> Table:
    lines = published_rows(__file__, f"table-b{number}")
    columns, rows = list(lines[0])[2:-1], []
    published = dict.fromkeys(line["Features"] for line in lines)
    for features in published if Setup(*pair, DETERMINISTIC) in results else ():
        for line in [{"Model": DETERMINISTIC}, *(e for e in lines if e["Features"] == features)]:
            if (result := results.get(Setup(*pair, line["Model"]))) is None:
                continue
            gaps = [
                beside(result.gap(f"{features} {column[-1]}", column[:-2]), line.get(column, ""))
                for column in columns
            ]
            ece, uce = (100 * result.reliability[name]["error"] for name in ("ece", "uce"))
            rows.append(
                [features, line["Model"], *gaps, beside(ece, line.get("ECE", "")), beside(uce)]
            )
    note = (
        "Adversarial minus clean distance (E energy, W Wasserstein), and calibration errors in per "
        "cent. The paper's are in brackets. A gap grows with the features' scale, so gaps do not "
        "rank models."
    )
    headings = ["Features", "Model", *columns, "ECE", "UCE"]
    return Table(f"Table B{number}: {subject}", note, headings, rows)


def _mean_auroc(results: list[Result], score: str, attacks: list[str]) -> str:
    areas = [result.auroc(score, attack)["value"] for result in results for attack in attacks]
    known = [area for area in areas if area is not None]
    return beside(fmean(known) if known else None)


def _summary(results: Results, attacks: list[str]) -> Table:
    pairs, rows = {setup[:2] for setup in results}, []
    for variant in dict.fromkeys(setup.variant for setup in results):
        own = [result for setup, result in results.items() if setup.variant == variant]
        if len(own) == len(pairs):
            areas = [_mean_auroc(own, score, attacks) for score in [*COLUMNS, GUARD]]
            accuracy = fmean(result.accuracy["value"] or 0 for result in own)
            rows.append([variant, *areas, _percent(accuracy), f"{fmean(r.cost for r in own):.1f}"])
    note = (
        f"AUROC, averaged over the networks and attacks. The {GUARD} detector joins Logits W, "
        "Early W (the first block, which we add) and the margin. "
        "Cost is the time to classify and measure, in bare deterministic passes."
    )
    headings = ["Model", *COLUMNS, GUARD, "Accuracy", "Cost"]
    return Table("Do Bayesian layers detect better?", note, headings, rows)


def _per_image(results: Results, attacks: list[str], score: str, title: str) -> Table:
    def cell(result: Result, attack: str) -> str:
        area, caught = result.auroc(score, attack)["value"], result.flagged(score, attack)
        return f"{beside(area)}, {caught['count']}/{caught['total']}"

    rows = [
        [
            *setup,
            _percent(result.accuracy["value"]),
            _percent(result.deviation),
            _percent(result.flagged(score, CLEAN)["value"]),
            *(cell(result, attack) for attack in attacks),
        ]
        for setup, result in results.items()
    ]
    note = (
        "AUROC, and how many of the successful attacks are caught at a 10% alarm rate. Deviation "
        "is the size of the posterior's deviations, as a share of the weights'."
    )
    headings = ["Data", "Network", "Model", "Accuracy", "Deviation", "False alarms", *attacks]
    return Table(title, note, headings, rows)


def tables(results: Results) -> Iterator[Table]:
    attacks = next(iter(results.values())).attacks
    yield _summary(results, attacks)
    yield _per_image(results, attacks, GUARD, f"Single images: the {GUARD} detector")
    for features in FEATURES:
        title = f"Single images: the Wasserstein distance of {features} alone"
        yield _per_image(results, attacks, f"{features} W", title)
    for number, pair in enumerate(NETWORKS, 1):
        yield _published(results, number, pair, " ".join(pair))
    if any(VARIANTS[setup.variant][2] != "gaussian" for setup in results):
        yield _published(results, 5, NETWORKS[0], f"priors on {' '.join(NETWORKS[0])}")
