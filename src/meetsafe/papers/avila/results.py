"""The paper's gaps between mean distances, and how well the distances detect single images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meetsafe.auditing.metrics import Area, auroc
from meetsafe.auditing.reliability import Reliability, reliability
from meetsafe.auditing.runs import Cell
from meetsafe.detection.bayes import bayes
from meetsafe.detection.heads.base import Samples
from meetsafe.ops.conformal import p_values
from meetsafe.ops.rates import Rate, rate
from meetsafe.papers.avila.cells import CLEAN, DISTANCES, FEATURES, HELD_OUT, MARGIN
from meetsafe.papers.base import ALARM_RATE
from meetsafe.papers.claims import Figure

COLUMNS = [f"{features} {letter}" for features in FEATURES for letter in DISTANCES]
GUARD = "bayes"
# The columns behind each score: one distance alone, or the signals of the `bayes` detector.
SCORES = {column: [column] for column in COLUMNS} | {GUARD: ["Early W", "Logits W", MARGIN]}


@dataclass(frozen=True)
class Result:
    """One model's measurements. An attack that never succeeded has an empty cell."""

    measured: dict[str, Cell]
    cost: float
    deviation: float | None = None

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.measured if name not in (CLEAN, HELD_OUT)]

    @property
    def accuracy(self) -> Rate:
        return rate(self.measured[CLEAN]["correct"])

    @property
    def reliability(self) -> Reliability:
        return reliability(self.measured[CLEAN]["logits"], self.measured[CLEAN]["correct"])

    def gap(self, column: str, attack: str) -> float | None:
        """Return the mean adversarial distance minus the mean clean one."""
        attacked, clean = self._values(attack, [column]), self._values(CLEAN, [column])
        return float(attacked.mean() - clean.mean()) if len(attacked) else None

    def distance(self, column: str, attack: str) -> Figure | None:
        """Return the mean adversarial distance. Its error needs at least two successes."""
        if len(values := self._values(attack, [column])) < 2:
            return None
        return Figure(float(values.mean()), float(values.std()) / len(values) ** 0.5)

    def auroc(self, score: str, attack: str) -> Area:
        return auroc(*self._scores(score, CLEAN, attack)[1:])

    def flagged(self, score: str, images: str) -> Rate:
        calibration, scores = self._scores(score, images)
        return rate(p_values(scores, calibration.sort().values) <= ALARM_RATE)

    def record(self) -> dict[str, Any]:
        return {
            "accuracy": self.accuracy,
            "calibration": self.reliability,
            "cost": self.cost,
            "deviation": self.deviation,
            "false_alarms": {score: self.flagged(score, CLEAN) for score in SCORES},
            "attacks": [self._attack_record(attack) for attack in self.attacks],
        }

    def _attack_record(self, attack: str) -> dict[str, Any]:
        tried, fooled = len(self.measured[CLEAN]["attacked"]), len(self._values(attack, [MARGIN]))
        return {
            "attack": attack,
            "success": rate(torch.arange(tried) < fooled),
            "gaps": {column: self.gap(column, attack) for column in COLUMNS},
            "auroc": {score: self.auroc(score, attack) for score in SCORES},
            "caught": {score: self.flagged(score, attack) for score in SCORES},
        }

    def _values(self, images: str, columns: Sequence[str]) -> Tensor:
        cell = self.measured[images]
        return torch.stack([cell.get(name, torch.empty(0)).double() for name in columns], 1)

    def _scores(self, score: str, *image_sets: str) -> list[Tensor]:
        """Score the calibration images, and then each set, with the `bayes` detector's head."""
        columns, head = SCORES[score], bayes().head
        for_head, held_out = self._values(HELD_OUT, columns).tensor_split(2)
        # This head learns from clean values alone, so it gets no attacked or noisy ones.
        head.fit(Samples(columns, for_head, lambda: for_head[:0], lambda: for_head[:0]))
        values = [held_out, *(self._values(images, columns) for images in image_sets)]
        return [head(each).amax(1) for each in values]
