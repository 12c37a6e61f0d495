"""The next steps that follow from an audit, with their commands. It reads only the JSON report."""

import shlex
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from meetsafe.auditing.decision import HOLDS_UP_TO, Summary
from meetsafe.auditing.stopping import is_above
from meetsafe.auditing.trials import EFFORTS
from meetsafe.ops.rates import describe
from meetsafe.ops.squeezers import LEVELS

# The options with which a guard is loaded again, and those of them that describe its model.
LOADING, OF_MODEL = ("model", "weights", "sentinel", "sentinel_weights", "backbone"), ("weights",)
NEW_SENTINEL, NEW_GUARD = "new-sentinel.safetensors", "new-guard.safetensors"

# The sentinel alone must hold on this many more images than the guard, since fewer may be luck.
CLEAR_LEAD = 3


class Step(NamedTuple):
    """In `commands`, a word in capitals stands for something that the audit was not told."""

    name: str
    title: str
    reason: str
    commands: list[str]


class Commands:
    """Writes shell commands for the guard, the model and the images of one report."""

    def __init__(self, summary: Summary) -> None:
        self.inputs, guard, threat = summary["inputs"], summary["guard"], summary["threat"]
        is_linf, eps = threat["norm"] == "linf", threat["eps"]
        size = f"{round(eps * LEVELS)}/{LEVELS}" if is_linf else f"{eps:g}"
        self.budget = ["--norm", threat["norm"], "--eps", size]
        self.model = self._given("model", guard["model"] or "MODEL")
        self.guard, self.sentinel = (
            self._given("guard", "GUARD"),
            self._given("sentinel", "SENTINEL"),
        )
        self.harmless = [word for name in guard["harmless"] for word in ("--harmless", name)]
        self.rate = f"{100 * guard['alarm_rate']:g}%"

    def _given(self, name: str, otherwise: str) -> str:
        word = str((self.inputs.get(name) or [otherwise])[0])
        # A name that starts with a dash would be read as an option.
        return f"./{word}" if word.startswith("-") else word

    def _line(self, words: list[str], repeated: tuple[str, ...]) -> str:
        pairs = [(name, value) for name in repeated for value in self.inputs.get(name, ())]
        options = [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", value)]
        return shlex.join(["meetsafe", *words, *options])

    def audit(self, *options: str) -> str:
        images = self._given("images", "UNSEEN_IMAGES")
        return self._line(["audit", self.guard, images, *self.budget, *options], LOADING)

    def recalibrate(self, *options: str) -> str:
        words = ["recalibrate", self.guard, "CLEAN_IMAGES", *options, "-o", NEW_GUARD]
        return self._line(words, LOADING)

    def harden(self, time: str) -> list[str]:
        train = ["harden", self.model, "TRAINING_IMAGES", *self.budget, "--time", time]
        return [
            self._line([*train, *self.harmless, "-o", NEW_SENTINEL], OF_MODEL),
            self.fit(self.model, NEW_SENTINEL, OF_MODEL),
        ]

    def fit(self, model: str, sentinel: str, repeated: tuple[str, ...] = ()) -> str:
        words = ["fit", model, "CLEAN_IMAGES", "--sentinel", sentinel, "--alarm-rate", self.rate]
        return self._line([*words, *self.harmless, "-o", NEW_GUARD], repeated)


def next_steps(summary: Summary) -> list[dict[str, Any]]:
    """Return the steps that the findings call for, the most useful one first."""
    commands = Commands(summary)
    found = (each(summary, commands) for each in (_doubts, _stronger_guard, _more_evidence))
    return [step._asdict() for step in chain(*found)]


def _doubts(summary: Summary, commands: Commands) -> Iterator[Step]:
    alarms = summary["clean"]["false_alarms"]
    if is_above(alarms, summary["guard"]["alarm_rate"]):
        reason = (
            f"The guard flags {describe(alarms)} of these clean images, where it promises "
            f"{commands.rate}. Give it more clean images from this source."
        )
        yield Step("recalibrate", "Recalibrate the guard", reason, [commands.recalibrate()])
    if summary["masked_gradients"]:
        effort = summary["effort"]
        factor = 4 * (EFFORTS[effort].steps if effort in EFFORTS else effort)
        reason = "A check failed, so a longer search on the exact model may find more."
        command = commands.audit("--effort", f"{factor:g}", "--exact")
        yield Step("attack_harder", "Attack it harder", reason, [command])
    if not summary["guard"]["gradients"] and not summary["transfer_tried"]:
        reason = "The model gives no gradients. Attacks made on a similar model often carry over."
        command = commands.audit("--transfer-from", "SIMILAR_MODEL")
        yield Step("transfer", "Try a transferred attack", reason, [command])


def _stronger_guard(summary: Summary, commands: Commands) -> Iterator[Step]:
    worst, gate = summary["evasion"]["worst_case"]["value"], summary["gate"]
    if worst <= (gate["limit"] if gate else HOLDS_UP_TO):
        return
    found = f"An attacker who knows the guard evades on {worst:.0%} of the images."
    if summary["guard"]["sentinel"]:
        reason = f"{found} Train its sentinel at this budget, for longer and on more images."
        yield Step("harden_longer", "Harden for longer", reason, commands.harden("2h"))
    else:
        reason = f"{found} Only a hardened sentinel resists that attacker."
        yield Step("harden", "Harden a sentinel", reason, commands.harden("30m"))
    alone, own = summary["sentinel_alone"], summary["clean"]["no_right_answer"]
    if (
        alone
        and own["total"]
        and alone["guard_evasion"]["count"] - alone["evasion"]["count"] >= CLEAR_LEAD
        and alone["no_right_answer"]["value"] <= own["value"]
    ):
        reason = (
            f"It was evaded on {alone['evasion']['count']} of {alone['evasion']['total']} images "
            f"and the guard on {alone['guard_evasion']['count']}, and it leaves no more clean "
            "images without a right answer. Guard it in place of the model, and audit that."
        )
        command = commands.fit(commands.sentinel, commands.sentinel)
        yield Step("sentinel_alone", "Use the sentinel alone", reason, [command])
    yield from _higher_rate(summary, commands)


def _higher_rate(summary: Summary, commands: Commands) -> Iterator[Step]:
    attackers = {"unaware": "does not know the guard", "adaptive": "knows it"}
    rows, gains = summary["alarm_rates"], {}
    for row in rows[1:]:
        if lower := [
            f"from {rows[0][key]['value']:.0%} to {row[key]['value']:.0%} for an attacker who "
            f"{words} ({row[key]['total']} images)"
            for key, words in attackers.items()
            if row[key] and row[key]["count"] < rows[0][key]["count"]
        ]:
            gains[f"{100 * row['alarm_rate']:g}%"] = ", and ".join(lower)
    if gains:
        reason = " ".join(f"At {rate}, evasion falls {gain}." for rate, gain in gains.items())
        command = commands.recalibrate("--alarm-rate", next(iter(gains)))
        yield Step("raise_alarm_rate", "Raise the alarm rate", reason, [command])


def _more_evidence(summary: Summary, commands: Commands) -> Iterator[Step]:
    sample, gate = summary["sample"], summary["gate"]
    within = [each for key, each in summary["decision"].items() if key != "beyond_budget"]
    # The limit is the question that the user asked, so it alone decides if there is one.
    counts = [each["images_needed"] for each in ([gate] if gate else within)]
    if needed := min(filter(None, counts), default=None):
        reason = (
            f"{sample['attacked']:,} attacked images leave a result open, and about {needed:,} "
            "should settle it."
        )
        if sample["available"] < needed + sample["own_copy"]:
            reason += f" The audit was given only {sample['available']:,}, so add more."
        limit = ["--max-evasion", f"{100 * gate['limit']:g}%"] if gate else []
        command = commands.audit("--count", str(needed), *limit)
        yield Step("more_images", "Attack more images", reason, [command])
