"""What `fit` tells the user about a guard."""

from meetsafe.guard.judge import Judge
from meetsafe.ops.conformal import rate_interval
from meetsafe.ops.rates import describe


def summary(judge: Judge) -> str:
    scorer, calibration = judge.scorer, judge.scorer.calibration
    low, high = rate_interval(calibration.rate, len(calibration.scores))
    lines = [
        f"Detector {judge.name!r} ({', '.join(dict.fromkeys(scorer.names))}), fitted on "
        f"{len(calibration.learned):,} images and calibrated on "
        f"{len(calibration.scores):,} others.",
        f"False-alarm rate {calibration.rate * 100:g}% (95% interval {low:.2%} to {high:.2%}).",
    ]
    if accuracy := judge.findings.get("accuracy"):
        lines.append(
            f"The model's accuracy on these images is {describe(accuracy)}. If you expect more, "
            "check its mean, std and input size."
        )
    lines.append(
        "Use clean images that the model never trained on: its training images look too easy, "
        "and real traffic would be flagged more often."
    )
    if scorer.sentinels:
        lines.append(
            "This guard stops attacks made for the bare model, and resists an attacker who knows "
            "the guard as far as its sentinel is robust; `meetsafe audit` measures how far."
        )
    else:
        lines.append(
            "This guard stops attacks made for the bare model. An attacker who knows the guard "
            "gets past it; to resist one, give it a sentinel from `meetsafe harden`."
        )
    return "\n".join(lines)
