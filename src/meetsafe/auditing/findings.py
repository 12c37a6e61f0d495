"""What an audit found, and its summary as plain values. docs/formats.md describes the keys."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.attacks.budget import GRID_SLACK, Budget
from meetsafe.auditing.masking import Check
from meetsafe.auditing.metrics import auroc
from meetsafe.auditing.outcomes import Outcome
from meetsafe.auditing.reliability import reliability
from meetsafe.auditing.sentinel_alone import Alone
from meetsafe.data.labels import Classes
from meetsafe.guard.judge import Judge
from meetsafe.guard.verdict import Verdict
from meetsafe.ops.rates import Rate, describe, rate
from meetsafe.ops.squeezers import LEVELS
from meetsafe.sentinels.certificate import CHANCE, RISK

FORMAT_VERSION = 1
REPORTED = ("detector", "model", "fingerprint", "alarm_rate", "calibration_images", "sentinel")
# Up to each share of evasions, the words for it.
GRADES = ((0.1, "holds"), (0.5, "holds in part"), (1.0, "does not hold"))


@dataclass(frozen=True)
class GuardFacts:
    """The guard as it was during the audit. A later recalibration does not change these."""

    detector: str
    model: str | None
    fingerprint: str
    alarm_rate: float
    calibration_images: int
    sentinel: bool
    threshold: float
    keyed: bool
    classes: Classes

    @classmethod
    def of(cls, judge: Judge, *, keyed: bool) -> Self:
        classifier, calibration = judge.scorer.classifier, judge.scorer.calibration
        return cls(
            detector=judge.name,
            model=classifier.model.name,
            fingerprint=judge.fingerprints[0],
            alarm_rate=calibration.rate,
            calibration_images=len(calibration.scores),
            sentinel=bool(judge.scorer.sentinels),
            threshold=calibration.threshold,
            keyed=keyed,
            classes=classifier.classes,
        )


@dataclass(frozen=True)
class Findings:
    """`originals`, `names` and `labels` are those of the first few attacked images."""

    guard: GuardFacts
    budget: Budget
    effort: str
    seed: int
    labelled: bool
    clean: Verdict
    correct: Tensor
    outcomes: list[Outcome]
    checks: list[Check]
    alone: Alone | None
    certified: Tensor | None
    originals: Tensor
    names: list[str]
    labels: Tensor

    @property
    def rows(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.trial.role == "row"]

    @property
    def within_budget(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.trial.budget.eps <= self.budget.eps]

    def evasion(self, eps: float) -> dict[str, Rate]:
        """The worst case for each image, over every attack that stayed within `eps`."""
        tried = self.within_budget
        unaware = [o for o in tried if not o.trial.aware]

        def ever(outcomes: Iterable[Outcome], what: str = "evaded") -> Rate:
            reach = eps * (1 + 1e-5) + GRID_SLACK / LEVELS
            return rate(
                torch.stack([getattr(o, what) & (o.distance <= reach) for o in outcomes]).any(0)
            )

        keyless = [o for o in tried if o.trial.blind]
        return ({"key_unknown": ever(unaware + keyless)} if keyless else {}) | {
            "worst_case": ever(tried),
            "worst_case_8_bit": ever(o for o in tried if o.trial.budget.quantised),
            "unaware": ever(unaware),
            "without_guard": ever(tried, "fooled"),
        }

    def summary(self) -> dict[str, Any]:
        evasion = self.evasion(self.budget.eps)
        budgets = sorted({o.trial.budget.eps for o in self.outcomes if o.trial.role != "check"})
        masked = not all(check["passed"] for check in self.checks)
        return {
            "format_version": FORMAT_VERSION,
            "release": __version__,
            "verdict": self._verdict(evasion, masked),
            "guard": {name: getattr(self.guard, name) for name in REPORTED},
            "threat": {"norm": self.budget.norm, "eps": self.budget.eps, "text": str(self.budget)},
            "effort": self.effort,
            "seed": self.seed,
            "clean": {
                "labels": "given" if self.labelled else "predicted",
                "accuracy": rate(self.correct if self.labelled else self.correct[:0]),
                "false_alarms": rate(self.clean.flagged),
            },
            "calibration": reliability(self.clean.logits, self.correct) if self.labelled else None,
            "evasion": evasion,
            "sentinel_alone": self._alone(),
            "certificate": self._certificate(),
            "attacks": [self._row(outcome) for outcome in self.rows],
            "curve": [{"eps": eps, **self.evasion(eps)} for eps in budgets],
            "masked_gradients": masked,
            "checks": self.checks,
        }

    def _alone(self) -> dict[str, Any] | None:
        if self.alone is None:
            return None
        return {**self.alone} | ({} if self.labelled else {"accuracy": rate(self.correct[:0])})

    def _certificate(self) -> dict[str, Any] | None:
        if self.certified is None:
            return None
        evaded = torch.stack([outcome.evaded for outcome in self.within_budget]).any(0)
        return {
            "bound": rate(~self.certified),
            "chance": CHANCE,
            "risk": RISK,
            "beaten": int((self.certified & evaded).sum()),
        }

    def _about_sentinel(self) -> list[str]:
        lines = []
        if not self.guard.sentinel:
            lines.append(
                "The guard has no sentinel. To resist an attacker who knows it, train one with "
                "`meetsafe harden`."
            )
        if self.certified is not None:
            lines.append(
                f"Proven: no attack at {self.budget} evades on more than "
                f"{describe(rate(~self.certified))}. On each other image, a try passes with a "
                f"chance of at most 1 in {1 / CHANCE:,.0f}, at {1 - RISK:.1%} confidence."
            )
        if self.alone is not None:
            own, other = float(self.correct.float().mean()), self.alone["accuracy"]["value"]
            accuracy = (
                f"is {other:.1%} accurate where the model is {own:.1%}"
                if self.labelled
                else f"gives the model's answer on {other:.1%}"
            )
            lines.append(
                "The sentinel alone, as a classifier that rejects as many clean images, is evaded "
                f"on {describe(self.alone['evasion'])}, and {accuracy}."
            )
        return lines

    def _row(self, outcome: Outcome) -> dict[str, Any]:
        trial, fooled = outcome.trial, outcome.fooled
        return {
            "name": trial.name,
            "knows_guard": trial.aware,
            "knows_key": trial.aware and not trial.blind and self.guard.keyed,
            "quantised": trial.budget.quantised,
            "success": rate(fooled),
            "caught": rate(outcome.flagged[fooled]),
            "auroc": auroc(self.clean.score, outcome.score[fooled]),
            "evasion": rate(outcome.evaded),
            "median_distance": float(outcome.distance[fooled].median()) if fooled.any() else None,
            "steps": asdict(trial.attack).get("steps"),
        }

    def _verdict(self, evasion: dict[str, Rate], masked: bool) -> list[str]:
        def sentence(attacker: str, measured: Rate, how: str) -> str:
            grade = next(words for most, words in GRADES if (measured["value"] or 0) <= most)
            grade = "is unproven" if masked and grade != GRADES[-1][1] else grade
            return (
                f"Against an attacker who {attacker}, the guard {grade}: {how} gets a wrong label "
                f"accepted on {describe(measured)}."
            )

        lines = [
            sentence(
                "does not know it", evasion["unaware"], "the best standard attack on each image"
            ),
        ]
        knows = "knows it"
        if "key_unknown" in evasion:
            how = "the best attack on other draws"
            lines.append(sentence("knows it but not its key", evasion["key_unknown"], how))
            knows = "knows it and its key"
        lines.append(
            sentence(knows, evasion["worst_case"], "the best of all attacks on each image")
        )
        lines += self._about_sentinel()
        if masked:
            lines.append("A check for masked gradients failed, so robustness may be overstated.")
        if not self.labelled:
            lines.append("There were no labels, so the model's own predictions stood in for them.")
        return lines
