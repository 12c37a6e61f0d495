"""The paper's gaps between distances, and what they are worth on single images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meetsafe.auditing.metrics import Area, auroc
from meetsafe.auditing.reliability import Reliability, reliability
from meetsafe.auditing.runs import Cell
from meetsafe.detection.heads.tail_maximum import tail_scale
from meetsafe.ops.conformal import p_values
from meetsafe.ops.rates import Rate, rate
from meetsafe.papers.avila.cells import CLEAN, DISTANCES, FEATURES, HELD_OUT, MARGIN
from meetsafe.papers.stages import ALARM_RATE

COLUMNS = [f"{features} {letter}" for features in FEATURES for letter in DISTANCES]
# Each distance alone, and what the `bayes` detector is made of.
GUARD = "bayes"
SCORES = {column: [column] for column in COLUMNS} | {GUARD: ["Early W", "Logits W", MARGIN]}


@dataclass(frozen=True)
class Result:
    """One model's measurements. An attack that never succeeded has an empty cell."""

    measured: dict[str, Cell]
    cost: float

    @property
    def attacks(self) -> list[str]:
        return [name for name in self.measured if name not in (CLEAN, HELD_OUT)]

    @property
    def accuracy(self) -> Rate:
        return rate(self.measured[CLEAN]["correct"])

    @property
    def reliability(self) -> Reliability:
        return reliability(self.measured[CLEAN]["logits"], self.measured[CLEAN]["correct"])

    def success(self, attack: str) -> Rate:
        tried, fooled = len(self.measured[CLEAN]["attacked"]), len(self._values(attack, [MARGIN]))
        return rate(torch.arange(tried) < fooled)

    def gap(self, column: str, attack: str) -> float | None:
        """The mean adversarial distance minus the mean clean one."""
        attacked, clean = self._values(attack, [column]), self._values(CLEAN, [column])
        return float(attacked.mean() - clean.mean()) if len(attacked) else None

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
            "false_alarms": {score: self.flagged(score, CLEAN) for score in SCORES},
            "attacks": list(self._attack_records()),
        }

    def _attack_records(self) -> Iterator[dict[str, Any]]:
        for attack in self.attacks:
            yield {
                "attack": attack,
                "success": self.success(attack),
                "gaps": {column: self.gap(column, attack) for column in COLUMNS},
                "auroc": {score: self.auroc(score, attack) for score in SCORES},
                "caught": {score: self.flagged(score, attack) for score in SCORES},
            }

    def _values(self, images: str, columns: Sequence[str]) -> Tensor:
        cell = self.measured[images]
        return torch.stack([cell.get(name, torch.empty(0)).double() for name in columns], 1)

    def _scores(self, score: str, *image_sets: str) -> list[Tensor]:
        """The calibration scores, then each set's, as a guard would compute them."""
        for_head, held_out = self._values(HELD_OUT, SCORES[score]).tensor_split(2)
        zero, unit = tail_scale(for_head)
        values = [held_out, *(self._values(images, SCORES[score]) for images in image_sets)]
        return [((each - zero) / unit).amax(1) for each in values]
