"""What an audit found, and its summary as plain values. docs/formats.md describes the keys."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self

import torch
from torch import Tensor

from meetsafe import __version__
from meetsafe.attacks.budget import GRID_SLACK, Budget
from meetsafe.auditing.advice import next_steps
from meetsafe.auditing.cascade import Attacked
from meetsafe.auditing.decision import decisions, gate, recommendation, verdict
from meetsafe.auditing.masking import Check
from meetsafe.auditing.metrics import auroc
from meetsafe.auditing.outcomes import Outcome, flaggable, on_any
from meetsafe.auditing.reliability import reliability
from meetsafe.auditing.sentinel_alone import Baseline
from meetsafe.auditing.stopping import Looks
from meetsafe.auditing.trials import ADAPTIVE, ATTACKERS, INFORMED, TRANSFER, UNAWARE, higher_rates
from meetsafe.data.labels import Classes
from meetsafe.guard.calibration import Calibration
from meetsafe.guard.judge import Judge
from meetsafe.guard.verdict import Verdict
from meetsafe.ops.rates import Rate, rate
from meetsafe.ops.squeezers import LEVELS
from meetsafe.sentinels.certificate import CHANCE, RISK

FORMAT_VERSION = 2
REPORTED = ("detector", "model", "fingerprint", "sentinel", "gradients")


@dataclass(frozen=True)
class GuardFacts:
    """The guard as it was during the audit. A later recalibration does not change these."""

    detector: str
    model: str | None
    fingerprint: str
    sentinel: bool
    gradients: bool
    keyed: bool
    calibration: Calibration
    classes: Classes
    harmless: tuple[int, ...]

    @classmethod
    def of(cls, judge: Judge, *, keyed: bool, gradients: bool) -> Self:
        scorer = judge.scorer
        return cls(
            detector=judge.name,
            model=scorer.classifier.model.name,
            fingerprint=judge.fingerprints[0],
            sentinel=bool(scorer.robust_sentinels),
            gradients=gradients,
            keyed=keyed,
            calibration=scorer.calibration,
            classes=scorer.classifier.classes,
            harmless=scorer.harmless,
        )

    def summary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in REPORTED} | {
            "alarm_rate": self.calibration.rate,
            "calibration_images": len(self.calibration.scores),
            "harmless": [self.classes.name(index) for index in self.harmless],
        }


@dataclass(frozen=True)
class Findings:
    """Everything that an audit measured. All its tensors are on the CPU.

    `clean` and `clean_labels` cover the clean images, and `labels` and `certified` the attacked
    ones. `originals` and `names` cover only the first few attacked images.
    """

    guard: GuardFacts
    budget: Budget
    effort: str | float
    seed: int
    inputs: Mapping[str, list[str]]
    available: int
    limit: float | None
    looks: Looks
    labelled: bool
    clean: Verdict
    clean_labels: Tensor
    attacked: Attacked
    labels: Tensor
    copy_images: int
    checks: list[Check]
    sentinel_alone: Baseline | None
    certified: Tensor | None
    originals: Tensor
    names: list[str]

    @property
    def outcomes(self) -> list[Outcome]:
        return self.attacked.outcomes

    @property
    def rows(self) -> list[Outcome]:
        """The attacks within the budget that the report lists, by attacker."""
        listed = (outcome for outcome in self.within_budget if outcome.trial.role == "row")
        return sorted(listed, key=lambda outcome: ATTACKERS.index(outcome.trial.attacker))

    @property
    def within_budget(self) -> list[Outcome]:
        return [o for o in self.outcomes if o.trial.budget.eps <= self.budget.eps]

    @property
    def beyond_budget(self) -> list[Outcome]:
        """The attacks that have a budget of their own."""
        return [outcome for outcome in self.outcomes if outcome.trial.own_budget]

    @property
    def flaggable(self) -> Tensor:
        """The clean images among which false alarms are counted."""
        return flaggable(self.clean.label, self.guard.harmless)

    @property
    def clean_scores(self) -> Tensor:
        return self.clean.score[self.flaggable]

    def wins(self, eps: float) -> dict[str, Tensor]:
        """Return the worst case for each image, over every attack that stayed within `eps`."""
        tried, reach = self.within_budget, eps * (1 + 1e-5) + GRID_SLACK / LEVELS

        def ever(outcomes: Iterable[Outcome], what: str = "evaded") -> Tensor:
            return on_any(getattr(o, what) & (o.distance <= reach) for o in outcomes)

        present = (each for each in ATTACKERS if any(o.trial.attacker == each for o in tried))
        return {each: ever(o for o in tried if o.trial.is_open_to(each)) for each in present} | {
            "worst_case_8_bit": ever(o for o in tried if o.trial.budget.quantised),
            "without_guard": ever(tried, "fooled"),
        }

    def summary(self) -> dict[str, Any]:
        """Return the JSON report's content."""
        attacked, wins = self.attacked, self.wins(self.budget.eps)
        evasion = {key: self.looks.rate(int(won.sum()), len(won)) for key, won in wins.items()}
        if beyond := self.beyond_budget:
            evasion["beyond_budget"] = rate(on_any(o.evaded for o in beyond)[beyond[0].sampled])
        correct = self.clean.label == self.clean_labels
        measured = {
            "guard": self.guard.summary(),
            "inputs": dict(self.inputs),
            "date": datetime.now(UTC).date().isoformat(),
            "threat": {"norm": self.budget.norm, "eps": self.budget.eps, "text": str(self.budget)},
            "effort": self.effort,
            "seed": self.seed,
            "sample": {
                "available": self.available,
                "planned": self.looks.total,
                "attacked": attacked.count,
                "own_copy": self.copy_images,
                "stopped_by": attacked.stopped_by,
                "skipped": [trial.name for trial in attacked.skipped],
            },
            "clean": self._clean(correct),
            "calibration": reliability(self.clean.logits, correct) if self.labelled else None,
            "evasion": evasion,
            "by_class": self._by_class(wins[INFORMED]),
            "confusions": self._confusions(),
            "alarm_rates": self._alarm_rates(),
            "sentinel_alone": self._baseline(wins[INFORMED]),
            "certificate": self._certificate(),
            "attacks": [self._row(outcome) for outcome in self.rows],
            "attacks_beyond_budget": [
                self._row(o) | {"budget": o.trial.own_budget} for o in beyond
            ],
            "transfer_tried": any(outcome.trial.name == TRANSFER for outcome in self.outcomes),
            "curve": self._curve(),
            "masked_gradients": any(check["passed"] is False for check in self.checks),
            "checks": self.checks,
        }
        return concluded(measured, __version__, self.limit)

    def _if_labelled(self, hits: Tensor) -> Rate:
        return rate(hits if self.labelled else hits[:0])

    def _clean(self, correct: Tensor) -> dict[str, Any]:
        flagged, harmless = self.clean.flagged, self.guard.harmless
        passed = (self.flaggable & ~flagged)[~flaggable(self.clean_labels, harmless)]
        return {
            "labels": "given" if self.labelled else "predicted",
            "accuracy": self._if_labelled(correct),
            "false_alarms": rate(flagged[self.flaggable]),
            "no_right_answer": rate(flagged | ~correct),
            "passes_unattacked": self._if_labelled(passed) if harmless else None,
        }

    def _by_class(self, evaded: Tensor) -> list[dict[str, Any]]:
        flagged, truth = self.clean.flagged[self.flaggable], self.clean_labels[self.flaggable]
        return [
            {
                "index": index,
                "name": self.guard.classes.name(index),
                "false_alarms": rate(flagged[truth == index]),
                "evasion": rate(evaded[self.labels == index]),
            }
            for index in torch.cat([truth, self.labels]).unique().tolist()
        ]

    def _confusions(self) -> list[dict[str, Any]]:
        """Count which class turned into which, by the first attack that evaded on each image."""
        became = torch.full_like(self.labels, -1)
        for outcome in reversed(self.within_budget):
            became = outcome.label.where(outcome.evaded, became)
        pairs = Counter(map(tuple, torch.stack([self.labels, became], 1)[became >= 0].tolist()))
        name = self.guard.classes.name
        return [{"from": name(a), "to": name(b), "count": n} for (a, b), n in pairs.most_common()]

    def _alarm_rates(self) -> list[dict[str, Any]]:
        """Return the false alarms and the evasion at the guard's rate and at higher ones.

        An unaware attacker would send the same images, so these are only judged again. An informed
        one would aim anew, so that figure needs a trial of its own.
        """
        calibration, rows = self.guard.calibration, []
        unaware = [o for o in self.within_budget if o.trial.attacker == UNAWARE]
        informed = {o.trial.alarm_rate: o for o in self.outcomes if o.trial.role == "rate"}
        sample = ~on_any([self.labels < 0, *(~o.sampled for o in informed.values())])
        if informed:
            informed[calibration.rate] = next(o for o in self.outcomes if o.trial.name == ADAPTIVE)
        for each in (calibration.rate, *higher_rates(calibration.rate)):
            threshold, known = replace(calibration, rate=each).threshold, informed.get(each)
            rows.append(
                {
                    "alarm_rate": each,
                    "false_alarms": rate(self.clean_scores > threshold),
                    "unaware": rate(on_any(o.evaded & (o.score <= threshold) for o in unaware)),
                    "adaptive": known and rate(known.evaded[sample]),
                }
            )
        return rows

    def _curve(self) -> list[dict[str, Any]]:
        """Return the evasion at each budget, on the sample that was attacked at all of them."""
        points = [o for o in self.outcomes if o.trial.role == "curve" and o.trial.knows_guard]
        sample = points[0].sampled if points else self.labels >= 0
        return [
            {"eps": eps} | {key: rate(won[sample]) for key, won in self.wins(eps).items()}
            for eps in sorted({self.budget.eps, *(o.trial.budget.eps for o in points)})
        ]

    def _baseline(self, evaded: Tensor) -> dict[str, Any] | None:
        if (alone := self.sentinel_alone) is None:
            return None
        unknown = {} if self.labelled else {"accuracy": rate(evaded[:0])}
        return {**alone, **unknown, "guard_evasion": rate(evaded[: alone["evasion"]["total"]])}

    def _certificate(self) -> dict[str, Any] | None:
        if self.certified is None:
            return None
        # A channel may move an image out of the budget, where a certificate promises nothing.
        evaded = on_any(o.evaded for o in self.within_budget if not o.trial.channel)
        return {
            "bound": self.looks.rate(int((~self.certified).sum()), len(self.certified)),
            "chance": CHANCE,
            "risk": RISK,
            "beaten": int((self.certified & evaded).sum()),
        }

    def _row(self, outcome: Outcome) -> dict[str, Any]:
        trial, fooled = outcome.trial, outcome.fooled & outcome.sampled
        return {
            "name": trial.name,
            "attacker": trial.attacker,
            "knows_guard": trial.knows_guard,
            "knows_key": trial.attacker == INFORMED and self.guard.keyed,
            "quantised": trial.budget.quantised,
            "decides": trial.decides,
            "success": rate(fooled[outcome.sampled]),
            "caught": rate(outcome.flagged[fooled]),
            "auroc": auroc(self.clean_scores, outcome.score[fooled]),
            "evasion": rate(outcome.evaded[outcome.sampled]),
            "median_distance": float(outcome.distance[fooled].median()) if fooled.any() else None,
            "steps": getattr(trial.attack, "steps", None),
        }


def concluded(measured: dict[str, Any], release: str, limit: float | None) -> dict[str, Any]:
    """Return a whole report: these measurements, after the conclusions that follow from them."""
    drawn: dict[str, Any] = {"decision": decisions(measured), "gate": gate(measured, limit)}
    drawn["recommendation"] = recommendation(measured | drawn)
    drawn["verdict"] = verdict(measured | drawn)
    drawn["next_steps"] = next_steps(measured | drawn)
    return {"format_version": FORMAT_VERSION, "release": release} | drawn | measured
