"""Every verdict of a reproduction, and the paper's measures of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from meetsafe.auditing.metrics import auroc, roc
from meetsafe.auditing.runs import Cell
from meetsafe.ops.rates import Rate, rate
from meetsafe.papers.base import ALARM_RATE
from meetsafe.papers.stenhuis.cells import CLEAN
from meetsafe.papers.stenhuis.scales import Setup

WHITE_BOX = ("cw-white", "adaptive")
# An attack with fewer successes than this is too uncertain to count as a detector's worst.
FEWEST_SUCCESSES = 10


@dataclass
class Results:
    """`verdicts[setup, detector][attack]` has each image's `score`, `flagged` and `wrong`."""

    models: dict[Setup, Cell] = field(default_factory=dict)
    verdicts: dict[tuple[Setup, str], dict[str, Cell]] = field(default_factory=dict)
    timings: dict[int, Cell] = field(default_factory=dict)

    def accuracy(self, setup: Setup, detector: str, attack: str) -> float | None:
        """(TPR + TNR) / 2 over all attacked copies. A white-box attack must also fool the model."""
        if setup.regime == "best":
            setup = self.best(setup, detector)
        if attack not in (verdicts := self.verdicts.get((setup, detector), {})):
            return None
        stopped = verdicts[attack]["flagged"] | (~verdicts[attack]["wrong"] & (attack in WHITE_BOX))
        return float(stopped.double().mean() + 1 - verdicts[CLEAN]["flagged"].double().mean()) / 2

    def best(self, setup: Setup, detector: str) -> Setup:
        """Whichever of AL and RCE gives the detector the higher accuracy on DeepFool."""
        options = [setup._replace(regime=regime) for regime in ("al", "rce")]
        return max(options, key=lambda option: self.accuracy(option, detector, "deepfool") or 0)

    def model_figure(self, setup: Setup, measure: str) -> float | None:
        """Return a column of Table 1."""
        if setup not in self.models:
            return None
        if measure == "zero-gradient":
            return float(self.models[setup]["dead_gradients"].double().mean())
        return 1 - float(self.verdicts[setup, "default"][measure]["wrong"].double().mean())

    def grey_box(self, setup: Setup, detector: str = "default") -> list[str]:
        return [name for name in self.verdicts[setup, detector] if name not in (CLEAN, *WHITE_BOX)]

    def missed(self, setup: Setup, detector: str, attack: str) -> Rate:
        """Return the share of successful attacks on right answers that were not flagged."""
        clean, attacked = (self.verdicts[setup, detector][name] for name in (CLEAN, attack))
        succeeded = attacked["wrong"] & ~clean["wrong"][: len(attacked["wrong"])]
        return rate(~attacked["flagged"][succeeded])

    def worst_miss(self, setup: Setup, detector: str) -> tuple[float, str]:
        """Return this detector's highest miss rate on a grey-box attack, and that attack's name."""
        rates = {a: self.missed(setup, detector, a) for a in self.grey_box(setup, detector)}
        counted = {a: r for a, r in rates.items() if r["total"] >= FEWEST_SUCCESSES} or rates
        return max((found["value"] or 0.0, attack) for attack, found in counted.items())

    def records(self) -> Iterator[dict[str, Any]]:
        for (setup, detector), verdicts in self.verdicts.items():
            clean = verdicts[CLEAN]
            for attack, verdict in verdicts.items():
                if attack == CLEAN:
                    continue
                points = zip(*roc(clean["score"], verdict["score"]), strict=True)
                yield {
                    **setup._asdict(),
                    "detector": detector,
                    "attack": attack,
                    "accuracy": self.accuracy(setup, detector, attack),
                    "optimistic_accuracy": max(
                        (c + 1 - a) / 2 for a, c in points if a <= ALARM_RATE
                    ),
                    "auroc": auroc(clean["score"], verdict["score"]),
                    "false_alarms": rate(clean["flagged"]),
                    "flagged": rate(verdict["flagged"]),
                    "missed": self.missed(setup, detector, attack),
                }
