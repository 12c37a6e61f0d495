"""What `fit` tells the user about a guard."""

from collections.abc import Iterator

from meetsafe.guard.judge import Judge
from meetsafe.ops.conformal import rate_interval
from meetsafe.ops.rates import describe

# A learned head that agrees with the model less often than this is short of images.
GOOD_AGREEMENT = 0.9


def summary(judge: Judge) -> str:
    return "\n".join(_lines(judge))


def _lines(judge: Judge) -> Iterator[str]:
    scorer, calibration = judge.scorer, judge.scorer.calibration
    low, high = rate_interval(calibration.rate, len(calibration.scores))
    yield (
        f"Detector {judge.name!r} ({', '.join(dict.fromkeys(scorer.names))}), fitted on "
        f"{len(calibration.learned):,} images and calibrated on {len(calibration.scores):,} others."
    )
    yield f"False-alarm rate {calibration.rate * 100:g}% (95% interval {low:.2%} to {high:.2%})."
    if scorer.harmless:
        names = ", ".join(map(scorer.classifier.classes.name, scorer.harmless))
        yield f"Only images labelled {names} can be flagged, and the rate holds among those."
    if accuracy := judge.findings.get("accuracy"):
        yield (
            f"The model's accuracy on these images is {describe(accuracy)}. If you expect more, "
            "check its mean, std and input size."
        )
    yield from _about_sentinels(judge)
    if dropped := judge.findings.get("dropped"):
        yield f"Left out, since they caught too little that the others miss: {', '.join(dropped)}."
    if caught := judge.findings.get("caught"):
        each = (f"{name}, {found['count']} of {found['total']}" for name, found in caught.items())
        yield (
            f"Caught in a quick trial: {'; '.join(each)}. The guard was tuned on this trial, so "
            "run `meetsafe audit` for a fair figure."
        )
    yield (
        "Use clean images that the model never trained on: its training images look too easy, "
        "and real traffic would be flagged more often."
    )
    yield from _about_attackers(judge)


def _about_attackers(judge: Judge) -> Iterator[str]:
    scorer = judge.scorer
    stops = "most attacks are caught" if scorer.sentinels else "only textbook attacks are caught"
    yield f"From an attacker who has only your model, {stops}."
    if scorer.robust_sentinels:
        yield (
            "An attacker who fits a guard of their own, or who knows the guard, is resisted as far "
            "as the sentinel is robust; `meetsafe audit` measures how far."
        )
    else:
        yield (
            "An attacker who fits a guard of their own, or who knows the guard, gets past it. To "
            "resist them, give it a sentinel from `meetsafe harden`."
        )


def _about_sentinels(judge: Judge) -> Iterator[str]:
    for each in judge.scorer.sentinels:
        if each.agreement is None:
            continue
        needs_more = len(getattr(each, "references", ())) and each.agreement < GOOD_AGREEMENT
        name = f" ({each.classifier.model.name})" if each.classifier.model.hub_name else ""
        yield (
            f"The {each.name}{name} gives the model's answer on {each.agreement:.0%} of clean "
            f"images, and has {float(each.scale.shares.sum()):.0%} of the alarm rate."
            + (" More clean images would help it." if needs_more else "")
        )
