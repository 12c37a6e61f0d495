"""Every verdict of a reproduction, and the paper's measures of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from meetsafe.auditing.metrics import auroc, roc
from meetsafe.auditing.runs import Cell
from meetsafe.comparing.contest import CLEAN, Verdicts
from meetsafe.comparing.ranking import worst_attack
from meetsafe.detection.registry import DETECTORS
from meetsafe.ops.rates import Rate, rate
from meetsafe.papers.base import ALARM_RATE
from meetsafe.papers.claims import Figure
from meetsafe.papers.stenhuis.scales import Setup

WHITE_BOX = ("cw-white", "adaptive")


@dataclass
class Results:
    """`verdicts[setup, detector][attack]` has each image's `score`, `flagged` and `wrong`."""

    models: dict[Setup, Cell] = field(default_factory=dict)
    verdicts: dict[tuple[Setup, str], Verdicts] = field(default_factory=dict)
    timings: dict[int, dict[str, float]] = field(default_factory=dict)

    @property
    def detectors(self) -> list[str]:
        """The registered detectors that have results on every model."""
        return [d for d in DETECTORS if all((s, d) in self.verdicts for s in self.models)]

    @property
    def best_setups(self) -> list[Setup]:
        return list(dict.fromkeys(setup._replace(regime="best") for setup in self.models))

    def figure(self, setup: Setup, detector: str, attack: str) -> Figure | None:
        """(TPR + TNR) / 2 over all attacked copies. A white-box attack must also fool the model."""
        if setup.regime == "best":
            setup = self.best(setup, detector)
        if attack not in (verdicts := self.verdicts.get((setup, detector), {})):
            return None
        stopped = verdicts[attack]["flagged"] | (~verdicts[attack]["wrong"] & (attack in WHITE_BOX))
        lead = Figure.share(stopped) - Figure.share(verdicts[CLEAN]["flagged"])
        return Figure((1 + lead.value) / 2, lead.error / 2)

    def accuracy(self, setup: Setup, detector: str, attack: str) -> float | None:
        return found.value if (found := self.figure(setup, detector, attack)) else None

    def best(self, setup: Setup, detector: str) -> Setup:
        """Whichever of AL and RCE is more accurate on DeepFool, or plain if neither was run."""
        plain, *others = (setup._replace(regime=regime) for regime in ("plain", "al", "rce"))
        run = [other for other in others if (other, detector) in self.verdicts]
        return max(run, key=lambda s: self.accuracy(s, detector, "deepfool") or 0, default=plain)

    def model_figure(self, setup: Setup, measure: str) -> float | None:
        """Return a column of Table 1."""
        if setup not in self.models:
            return None
        if measure == "zero-gradient":
            return float(self.models[setup]["dead_gradients"].double().mean())
        return 1 - float(self._any_verdicts(setup)[measure]["wrong"].double().mean())

    def grey_box(self, setup: Setup) -> list[str]:
        return [name for name in self._any_verdicts(setup) if name not in (CLEAN, *WHITE_BOX)]

    def missed(self, setup: Setup, detector: str, attack: str) -> Rate:
        """Return the share of successful attacks on right answers that were not flagged."""
        return rate(~self._caught(setup, detector, attack))

    def worst_miss(self, setup: Setup, detector: str) -> tuple[float, str]:
        """Return this detector's highest miss rate on a grey-box attack, and that attack's name."""
        worst = worst_attack(
            {a: rate(self._caught(setup, detector, a)) for a in self.grey_box(setup)}
        )
        return (self.missed(setup, detector, worst)["value"] or 0.0, worst) if worst else (0.0, "-")

    def _caught(self, setup: Setup, detector: str, attack: str) -> Tensor:
        clean, attacked = (self.verdicts[setup, detector][name] for name in (CLEAN, attack))
        return attacked["flagged"][attacked["wrong"] & ~clean["wrong"][: len(attacked["wrong"])]]

    def _any_verdicts(self, setup: Setup) -> Verdicts:
        return next(found for (own, _), found in self.verdicts.items() if own == setup)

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
