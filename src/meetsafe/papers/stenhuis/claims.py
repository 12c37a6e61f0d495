"""The claims of Stenhuis et al. (2025), each with the cells that test it."""

from collections.abc import Iterator, Sequence
from itertools import product

from meetsafe.papers.claims import Claim, Figure, differences
from meetsafe.papers.report import published_rows
from meetsafe.papers.stenhuis.methods import ABLATED, NEIGHBOURS, SCORES, with_neighbours
from meetsafe.papers.stenhuis.results import Results
from meetsafe.papers.stenhuis.scales import Setup

# Those of the paper's Table 3.
BASELINES = ("i-defender", "lrd", "whitening", "kde-bu", "squeezing", "mahalanobis")
MAIN_ATTACKS = ("fgsm", "deepfool", "cw")


def _lead(results: Results, attacks: Sequence[str]) -> list[Figure]:
    """Return MeetSafe's lead over the best baseline, each taken on its worst of these attacks."""

    def average(detector: str) -> Figure | None:
        worst = [
            min(filter(None, (results.figure(setup, detector, attack) for attack in attacks)))
            for setup in results.best_setups
            if results.figure(setup, detector, "cw-white")
        ]
        return Figure.mean(worst) if worst else None

    rival = max(filter(None, map(average, BASELINES)), default=None)
    return differences([(average("meetsafe"), rival)])


def _against_published(results: Results) -> list[Figure]:
    published = {
        (Setup(row["data"], row["model"], row["regime"]), row["attack"]): row["detector=meetsafe"]
        for number in (3, 4, 5)
        for row in published_rows(__file__, f"table-{number}")
    }
    return differences(
        (results.figure(setup, "meetsafe", attack), Figure(float(text.split()[0])))
        for (setup, attack), text in published.items()
        if text[:1].isdecimal()
    )


def _range_over_neighbours(results: Results, detector: str, attack: str) -> Figure | None:
    found = [results.figure(ABLATED, with_neighbours(detector, k), attack) for k in NEIGHBOURS]
    return max(known) - min(known) if (known := [each for each in found if each]) else None


def _about_meetsafe(results: Results) -> Iterator[Claim]:
    accuracy, cells = results.figure, list(product(results.models, MAIN_ATTACKS))
    yield Claim(
        "MeetSafe reaches the accuracies in Tables 3 to 5, to within 0.05.",
        "Our accuracy minus the published one",
        _against_published(results),
        -0.05,
    )
    for attack, whose in [("cw-white", "the paper's"), ("adaptive", "our")]:
        yield Claim(
            f"MeetSafe withstands a white-box attacker, here with {whose} attack.",
            f"Its accuracy under {attack}",
            list(filter(None, (accuracy(s, "meetsafe", attack) for s in results.best_setups))),
            0.5,
        )
    yield Claim(
        "It gains at least 8.1 points on every baseline under the white-box attack.",
        "Its lead over the best baseline, averaged over the networks,",
        _lead(results, ["cw-white"]),
        0.081,
    )
    yield Claim(
        "It gains at least 10.2 points in the worst case.",
        "The same lead, with each detector on its worst attack,",
        _lead(results, [*MAIN_ATTACKS, "perc-al", "shadow", "cw-white"]),
        0.102,
    )
    yield Claim(
        "It detects better than I-Defender.",
        "Its accuracy minus I-Defender's",
        differences((accuracy(s, "meetsafe", a), accuracy(s, "i-defender", a)) for s, a in cells),
    )
    for score in SCORES:
        yield Claim(
            f"The {score} score helps it against C&W and DeepFool.",
            "The accuracy lost without that score",
            differences(
                (
                    accuracy(ABLATED, "meetsafe", a),
                    accuracy(ABLATED, f"meetsafe-without-{score}", a),
                )
                for a in ("cw", "deepfool")
            ),
        )
    yield Claim(
        "Adversarial learning and reverse cross-entropy help it to detect FGSM.",
        "Its accuracy minus that on the plain model",
        differences(
            (
                accuracy(s, "meetsafe", "fgsm"),
                accuracy(s._replace(regime="plain"), "meetsafe", "fgsm"),
            )
            for s in results.models
            if s.regime != "plain"
        ),
    )
    ratios = [
        t["meetsafe"] / t["bare"] for _, t in sorted(results.timings.items()) if "meetsafe" in t
    ]
    yield Claim(
        "On large images it takes at most 2.3 times as long as the bare model.",
        "That ratio on the largest images, with the guard on its faster copy of the model,",
        list(map(Figure, ratios[-1:])),
        2.3,
        below=True,
    )


def _about_its_parts(results: Results) -> Iterator[Claim]:
    accuracy, cells = results.figure, list(product(results.models, MAIN_ATTACKS))
    yield Claim(
        "LRD detects better than LOF.",
        "LRD's accuracy minus LOF's",
        differences((accuracy(s, "lrd", a), accuracy(s, "lof", a)) for s, a in cells),
    )
    yield Claim(
        "LRD depends less on k than LOF does.",
        "The range of LOF's accuracy over k, minus that of LRD's,",
        differences(
            (_range_over_neighbours(results, "lof", a), _range_over_neighbours(results, "lrd", a))
            for a in MAIN_ATTACKS
        ),
    )
    yield Claim(
        "Of the three scores, squeezing is best against DeepFool on CIFAR-10.",
        "Its accuracy minus that of each other score",
        differences(
            (accuracy(setup, "squeezing", "deepfool"), accuracy(setup, other, "deepfool"))
            for setup, other in product(results.models, ("lrd", "whitening"))
            if setup.data == "cifar10"
        ),
    )
    utilities = [cell["layer_utilities"] for cell in results.models.values()]
    yield Claim(
        "The last stage is among the three layers that FGSM moves most.",
        "Its place by layer utility",
        [Figure(float((each >= each[-1]).sum())) for each in utilities if len(each) > 3],
        3.5,
        below=True,
    )
    dead = {setup: Figure.share(cell["dead_gradients"]) for setup, cell in results.models.items()}
    yield Claim(
        "Reverse cross-entropy removes the zero gradients of plain training.",
        "The plain model's share of zero gradients, minus that with RCE,",
        differences(
            (dead.get(s._replace(regime="plain")), dead[s]) for s in dead if s.regime == "rce"
        ),
    )


def claims(results: Results) -> list[Claim]:
    return [*_about_meetsafe(results), *_about_its_parts(results)]
