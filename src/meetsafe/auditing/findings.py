"""What an audit found, and its summary as plain values. docs/formats.md describes the keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.attacks.budget import GRID_SLACK, Budget
from meetsafe.auditing.masking import Check
from meetsafe.auditing.metrics import auroc
from meetsafe.auditing.outcomes import Outcome
from meetsafe.auditing.reliability import reliability
from meetsafe.auditing.sentinel_alone import Baseline
from meetsafe.auditing.trials import TRANSFER
from meetsafe.data.labels import Classes
from meetsafe.guard.judge import Judge
from meetsafe.guard.verdict import Verdict
from meetsafe.ops.rates import Rate, describe, rate
from meetsafe.ops.squeezers import LEVELS
from meetsafe.sentinels.certificate import CHANCE, RISK

FORMAT_VERSION = 1
REPORTED = ("detector", "model", "fingerprint", "alarm_rate", "calibration_images", "sentinel")
HOLDS, PARTLY, FAILS = "holds", "holds in part", "does not hold"
# The verdict's words for an evasion rate up to each limit.
GRADES = ((0.1, HOLDS), (0.5, PARTLY), (1.0, FAILS))


def _grade(evasion: Rate) -> str:
    return next(words for most, words in GRADES if (evasion["value"] or 0) <= most)


def _on_any(hits: Iterable[Tensor]) -> Tensor:
    """Return, for each image, whether any of the trials hit it."""
    return torch.stack(list(hits)).any(0)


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
            sentinel=bool(judge.scorer.robust_sentinels),
            threshold=calibration.threshold,
            keyed=keyed,
            classes=classifier.classes,
        )


@dataclass(frozen=True)
class Findings:
    """Everything that an audit measured. All its tensors are on the CPU.

    `clean` and `correct` cover all the clean images, and `outcomes` and `certified` the attacked
    ones. `originals`, `names` and `labels` cover only the first few attacked images.
    """

    guard: GuardFacts
    budget: Budget
    effort: str
    seed: int
    labelled: bool
    clean: Verdict
    correct: Tensor
    outcomes: list[Outcome]
    checks: list[Check]
    sentinel_alone: Baseline | None
    certified: Tensor | None
    originals: Tensor
    names: list[str]
    labels: Tensor

    @property
    def rows(self) -> list[Outcome]:
        """The attacks within the budget that the report lists."""
        return [outcome for outcome in self.within_budget if outcome.trial.role == "row"]

    @property
    def within_budget(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.trial.budget.eps <= self.budget.eps]

    @property
    def beyond_budget(self) -> list[Outcome]:
        """The attacks that have a budget of their own."""
        return [outcome for outcome in self.outcomes if outcome.trial.own_budget]

    @property
    def transfer_tried(self) -> bool:
        return any(outcome.trial.name == TRANSFER for outcome in self.outcomes)

    def evasion(self, eps: float) -> dict[str, Rate]:
        """Return the worst case for each image, over every attack that stayed within `eps`."""
        tried = self.within_budget
        unaware = [o for o in tried if not o.trial.knows_guard]

        def ever(outcomes: Iterable[Outcome], what: str = "evaded") -> Rate:
            reach = eps * (1 + 1e-5) + GRID_SLACK / LEVELS
            return rate(_on_any(getattr(o, what) & (o.distance <= reach) for o in outcomes))

        keyless = [o for o in tried if not o.trial.knows_key]
        return ({"key_unknown": ever(unaware + keyless)} if keyless else {}) | {
            "worst_case": ever(tried),
            "worst_case_8_bit": ever(o for o in tried if o.trial.budget.quantised),
            "unaware": ever(unaware),
            "without_guard": ever(tried, "fooled"),
        }

    def summary(self) -> dict[str, Any]:
        """Return the JSON report's content."""
        evasion = self.evasion(self.budget.eps)
        evasion["beyond_budget"] = rate(_on_any(o.evaded for o in self.beyond_budget))
        budgets = sorted(
            {o.trial.budget.eps for o in self.within_budget if o.trial.role != "check"}
        )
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
            "sentinel_alone": self._baseline(),
            "certificate": self._certificate(),
            "attacks": [self._row(outcome) for outcome in self.rows],
            "attacks_beyond_budget": [
                self._row(outcome) | {"budget": outcome.trial.own_budget}
                for outcome in self.beyond_budget
            ],
            "transfer_tried": self.transfer_tried,
            "curve": [{"eps": eps, **self.evasion(eps)} for eps in budgets],
            "masked_gradients": masked,
            "checks": self.checks,
        }

    def _baseline(self) -> dict[str, Any] | None:
        if self.sentinel_alone is None:
            return None
        unknown = {} if self.labelled else {"accuracy": rate(self.correct[:0])}
        return {**self.sentinel_alone, **unknown}

    def _certificate(self) -> dict[str, Any] | None:
        if self.certified is None:
            return None
        # A channel may move an image out of the budget, where a certificate promises nothing.
        evaded = _on_any(o.evaded for o in self.within_budget if not o.trial.channel)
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
                "The guard has no robust sentinel. To resist an attacker who knows it, train one "
                "with `meetsafe harden`."
            )
        if self.certified is not None:
            lines.append(
                f"Proven: no attack at {self.budget} evades on more than "
                f"{describe(rate(~self.certified))}. On each other image, a try passes with a "
                f"chance of at most 1 in {1 / CHANCE:,.0f}, at {1 - RISK:.1%} confidence."
            )
        if self.sentinel_alone is not None:
            own = float(self.correct.float().mean())
            other = self.sentinel_alone["accuracy"]["value"]
            accuracy = (
                f"is {other:.1%} accurate where the model is {own:.1%}"
                if self.labelled
                else f"gives the model's answer on {other:.1%}"
            )
            lines.append(
                "The sentinel alone, as a classifier that rejects as many clean images, is evaded "
                f"on {describe(self.sentinel_alone['evasion'])}, and {accuracy}."
            )
        return lines

    def _row(self, outcome: Outcome) -> dict[str, Any]:
        trial, fooled = outcome.trial, outcome.fooled
        return {
            "name": trial.name,
            "knows_guard": trial.knows_guard,
            "knows_key": trial.knows_guard and trial.knows_key and self.guard.keyed,
            "quantised": trial.budget.quantised,
            "success": rate(fooled),
            "caught": rate(outcome.flagged[fooled]),
            "auroc": auroc(self.clean.score, outcome.score[fooled]),
            "evasion": rate(outcome.evaded),
            "median_distance": float(outcome.distance[fooled].median()) if fooled.any() else None,
            "steps": getattr(trial.attack, "steps", None),
        }

    def _verdict(self, evasion: dict[str, Rate], masked: bool) -> list[str]:
        def graded(measured: Rate) -> str:
            grade = _grade(measured)
            return "is unproven" if masked and grade != FAILS else grade

        def sentence(attacker: str, key: str, how: str) -> str:
            grade = graded(evasion[key])
            is_limited = grade in {HOLDS, PARTLY} and _grade(beyond) != HOLDS
            return (
                f"Against an attacker who {attacker}, the guard {grade}"
                f"{', but only' * is_limited} within {self.budget}: {how} gets a wrong label "
                f"accepted on {describe(evasion[key])}."
            )

        beyond, knows = evasion["beyond_budget"], "knows it"
        lines = [sentence("does not know it", "unaware", "the best such attack on each image")]
        if "key_unknown" in evasion:
            how, knows = "the best attack on other draws", "knows it and its key"
            lines.append(sentence("knows it but not its key", "key_unknown", how))
        lines.append(sentence(knows, "worst_case", "the best of all attacks on each image"))
        lines.append(
            "Against attacks beyond that budget, such as patches and rotations, the guard "
            f"{graded(beyond)}: the best of them on each image, made without knowing the guard, "
            f"gets a wrong label accepted on {describe(beyond)}."
        )
        lines += self._about_sentinel()
        if not self.transfer_tried:
            lines.append(
                "No attack was transferred from another model. To try one, give that model with "
                "transfer_from= (--transfer-from)."
            )
        if masked:
            lines.append("A check for masked gradients failed, so robustness may be overstated.")
        if not self.labelled:
            lines.append("There were no labels, so the model's own predictions stood in for them.")
        return lines
