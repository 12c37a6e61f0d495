"""The claims of Ávila et al. (2025), each with the cells that test it."""

import math
from collections.abc import Iterator, Mapping
from itertools import product

from meetsafe.auditing.metrics import Z_95
from meetsafe.auditing.runs import Cell
from meetsafe.papers.avila.cells import PICTURED_IMAGES
from meetsafe.papers.avila.results import Result
from meetsafe.papers.avila.scales import DETERMINISTIC, Setup
from meetsafe.papers.claims import Claim, Figure, differences

LOGITS, CONV = "Logits W", "Conv W"
FEWEST_TO_CORRELATE = 4

Results = Mapping[Setup, Result]


def _area(result: Result | None, attack: str, score: str = LOGITS) -> Figure | None:
    area = result.auroc(score, attack) if result else None
    if area is None or area["value"] is None or area["low"] is None or area["high"] is None:
        return None
    return Figure(area["value"], (area["high"] - area["low"]) / (2 * Z_95))


def _gains(results: Results, over: Mapping[str, str], *scores: str) -> list[Figure]:
    """Return each variant's AUROC minus that of the variant which `over` names for it."""
    return differences(
        (_area(own, attack, score), _area(results.get(s._replace(variant=other)), attack, score))
        for s, own in results.items()
        if (other := over.get(s.variant))
        for attack, score in product(own.attacks, scores)
    )


def _growth(result: Result, first: str, second: str) -> list[Figure]:
    """Return how much the second attack's gap exceeds the first's, as a share of the larger."""
    return [
        Figure(change.value / size, change.error / size)
        for change in differences(
            [(result.distance(LOGITS, second), result.distance(LOGITS, first))]
        )
        if (size := max(abs(result.gap(LOGITS, attack) or 0) for attack in (first, second)))
    ]


def _widening(cell: Cell | None) -> Figure | None:
    if cell is None or not {"Adversarial", "Clean"} <= cell.keys():
        return None
    # The log of a standard deviation of n images has an error of about 1 / sqrt(2n).
    ratio = float(cell["Adversarial"].std() / cell["Clean"].std())
    return Figure(math.log(ratio), PICTURED_IMAGES**-0.5)


def _correlation(results: Results) -> list[Figure]:
    from scipy.stats import spearmanr

    pairs = [
        (result.reliability["uce"]["error"], Figure.mean(areas).value)
        for result in results.values()
        if (areas := list(filter(None, (_area(result, attack) for attack in result.attacks))))
    ]
    if len(pairs) < FEWEST_TO_CORRELATE or math.isnan(found := spearmanr(pairs).statistic):
        return []
    return [Figure(abs(float(found)), (len(pairs) - 1) ** -0.5)]


def claims(results: Results, densities: Mapping[Setup, Cell]) -> Iterator[Claim]:
    bayesian = {s: result for s, result in results.items() if s.variant != DETERMINISTIC}
    yield Claim(
        "Adversarial features lie further from their class than clean ones.",
        "The AUROC of the logits' Wasserstein distance",
        list(filter(None, (_area(r, attack) for r in bayesian.values() for attack in r.attacks))),
        0.5,
    )
    yield Claim(
        "Bayesian layers detect better than the deterministic network.",
        "The AUROC gained, on logits and on convolutional features,",
        _gains(results, {s.variant: DETERMINISTIC for s in bayesian}, LOGITS, CONV),
    )
    yield Claim(
        "Their adversarial density is wider than the deterministic network's.",
        "The log of its width over the clean density's, minus the same for that network,",
        differences(
            (_widening(cell), _widening(densities.get(setup.deterministic)))
            for setup, cell in densities.items()
            if setup in bayesian
        ),
    )
    yield Claim(
        "Fully Bayesian models separate best.",
        "The AUROC gained over a Bayesian last layer with the same posterior",
        _gains(results, {"FullRe": "BLLRe", "FullMNF": "BLLMNF"}, LOGITS, CONV),
    )
    yield Claim(
        "Gaps grow with PGD's budget.",
        "The growth of the logits' gap from 0.15 to 0.3, as a share of the larger gap,",
        [each for r in bayesian.values() for each in _growth(r, "PGD 0.15", "PGD 0.3")],
    )
    changes = [each for r in bayesian.values() for each in _growth(r, "CW 0.005", "CW 0.01")]
    yield Claim(
        "Gaps barely change with C&W's learning rate.",
        "The change of the logits' gap from 0.005 to 0.01, as a share of the larger gap,",
        [Figure(abs(each.value), each.error) for each in changes],
        0.5,
        below=True,
    )
    yield Claim(
        "On logits, a Cauchy prior helps the last layer and a Gumbel prior the full model.",
        "The AUROC gained over the Gaussian prior",
        _gains(results, {"BLLMNF Cau": "BLLMNF", "FullMNF Gum": "FullMNF"}, LOGITS),
    )
    yield Claim(
        "Calibration does not predict detection.",
        "The size of the rank correlation between the models' UCE and their mean AUROC",
        _correlation(results),
        0.5,
        below=True,
    )
