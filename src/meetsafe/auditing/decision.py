"""What an audit's figures decide, and the sentences that say so. It reads only the JSON report."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

from meetsafe.auditing.stopping import is_above, is_below
from meetsafe.ops.rates import RISK, Rate, describe, rate_of

Summary = dict[str, Any]

HOLDS, PARTLY, FAILS = "holds", "holds in part", "does not hold"
INCONCLUSIVE, UNPROVEN = "inconclusive", "unproven"
HOLDS_UP_TO, PARTLY_UP_TO = 0.1, 0.5
COLOURS = {HOLDS: "green", PARTLY: "amber", FAILS: "red", INCONCLUSIVE: "grey", UNPROVEN: "grey"}
RULE = (
    f"The guard holds if the whole 95% interval of evasion is at most {HOLDS_UP_TO:.0%}, and does "
    f"not hold if it is all above {PARTLY_UP_TO:.0%}. It holds in part if evasion is above "
    f"{HOLDS_UP_TO:.0%} and the interval ends by {PARTLY_UP_TO:.0%}. Otherwise the result is "
    "inconclusive. A good result is called unproven if the attacks could not rely on gradients."
)
# For each key of `evasion` that gets a decision: its title, and how its sentence names it.
ATTACKERS = {
    "unaware": ("Does not know the guard", "an attacker who does not know it"),
    "own_copy": ("Fits a guard of their own", "an attacker who fits a guard of their own"),
    "key_unknown": ("Has the guard, but not its key", "an attacker who knows it but not its key"),
    "worst_case": ("Has the guard file", "an attacker who knows it"),
    "beyond_budget": (
        "Makes visible changes",
        "attacks beyond that budget, such as patches and rotations",
    ),
}
MOST_IMAGES = 100_000


class Decision(TypedDict):
    """`images_needed` is about how many images in all would settle an inconclusive grade."""

    attacker: str
    grade: str
    colour: str
    headline: str
    images_needed: int | None


def grade(evasion: Rate) -> str:
    if is_below(evasion, HOLDS_UP_TO):
        return HOLDS
    if is_above(evasion, PARTLY_UP_TO):
        return FAILS
    is_between = is_below(evasion, PARTLY_UP_TO) and (evasion["value"] or 0) > HOLDS_UP_TO
    return PARTLY if is_between else INCONCLUSIVE


def images_needed(measured: Rate, settles: Callable[[Rate], bool], risk: float) -> int | None:
    """Return about how many images would settle a question, if they evade at the measured rate.

    The result is None if the rate is so near a threshold that no likely sample would.
    """
    total, value = measured["total"], measured["value"] or 0
    while (total := math.ceil(1.05 * total)) <= MOST_IMAGES:
        counts = math.floor(value * total), math.ceil(value * total)
        if all(settles(rate_of(count, total, risk)) for count in counts):
            return total
    return None


def _is_unproven(summary: Summary) -> bool:
    return bool(summary["masked_gradients"] or not summary["guard"]["gradients"])


def _would_settle(needed: int | None) -> str:
    if needed is None:
        return "The rate is too near a threshold for more images to settle it."
    return f"About {needed:,} attacked images would settle it."


def decisions(summary: Summary) -> dict[str, Decision]:
    """Return the grade and the headline for each attacker that the audit tried."""
    found, evasion, budget = {}, summary["evasion"], summary["threat"]["text"]
    is_limited = "beyond_budget" in evasion and evasion["beyond_budget"]["value"] > HOLDS_UP_TO
    for key in (key for key in ATTACKERS if key in evasion):
        (title, whom), given, needed = ATTACKERS[key], grade(evasion[key]), None
        if given in {HOLDS, PARTLY} and _is_unproven(summary):
            given = UNPROVEN
        said = {INCONCLUSIVE: "the result is inconclusive", UNPROVEN: "the guard is unproven"}
        claim = said.get(given, f"the guard {given}")
        if key != "beyond_budget":
            claim += f"{', but only' * (is_limited and given in {HOLDS, PARTLY})} within {budget}"
        headline = (
            f"Against {whom}, {claim}: the best attack on each image gets a wrong label accepted "
            f"on {describe(evasion[key])}."
        )
        if given == INCONCLUSIVE:
            needed = images_needed(evasion[key], lambda each: grade(each) != INCONCLUSIVE, RISK)
            headline += f" {_would_settle(needed)}"
        if key == "own_copy" and summary["guard"]["sentinel"]:
            title += ", with no hardened sentinel"
            headline += (
                " Their guard had no hardened sentinel. They could train one too, so this is a "
                "lower bound, and the figure for an attacker who knows the guard is the upper one."
            )
        found[key] = Decision(
            attacker=title,
            grade=given,
            colour=COLOURS[given],
            headline=headline,
            images_needed=needed,
        )
    return found


def gate(summary: Summary, limit: float | None) -> dict[str, Any] | None:
    """Decide whether the worst case is shown to be within the user's limit."""
    if limit is None:
        return None
    evasion, needed = summary["evasion"]["worst_case"], None
    figure = f"Evasion of {describe(evasion)}"
    if is_above(evasion, limit):
        result, headline = "failed", f"{figure} is over the limit of {limit:.1%}."
    elif not is_below(evasion, limit):
        # An audit with a limit may stop early, so its last look has only half of the risk.
        needed = images_needed(
            evasion, lambda each: is_below(each, limit) or is_above(each, limit), RISK / 2
        )
        result = INCONCLUSIVE
        headline = f"{figure} may be over the limit of {limit:.1%}. {_would_settle(needed)}"
    elif _is_unproven(summary) and limit < 1:
        result = UNPROVEN
        headline = (
            f"{figure} is within the limit of {limit:.1%}, but the attacks could not rely on "
            "gradients, so it may be far higher."
        )
    else:
        result, headline = "passed", f"{figure} is within the limit of {limit:.1%}."
    return {"limit": limit, "result": result, "headline": headline, "images_needed": needed}


def recommendation(summary: Summary) -> str:
    """Say whether to ship: by the user's limit if there is one, and otherwise by the grades."""
    grades, limit = (
        {key: each["grade"] for key, each in summary["decision"].items()},
        summary["gate"],
    )
    within, worst = f"within {summary['threat']['text']}", grades["worst_case"]
    if limit:
        return {
            "passed": f"Ship it: {within}, evasion is shown to be within your limit.",
            "failed": f"Do not ship it: {within}, evasion is over your limit.",
        }.get(limit["result"], "Do not ship it yet: evasion is not shown to be within your limit.")
    if grades["unaware"] == FAILS:
        return "Do not ship it: most attacks get through, even with no knowledge of the guard."
    if worst == FAILS:
        whom = "has MeetSafe too" if grades.get("own_copy") == FAILS else "has the guard file"
        return f"Do not rely on it against anyone who {whom}: most of their attacks get through."
    return {
        HOLDS: f"Ship it against changes {within}: few get through, whatever the attacker knows.",
        PARTLY: f"Ship it only as one defence of several: it stops most attacks {within}, not all.",
    }.get(worst, "Do not decide yet: this audit does not show how well the guard holds.")


def verdict(summary: Summary) -> list[str]:
    """Return the report in sentences: the headlines, and then what qualifies them."""
    return [*(each["headline"] for each in summary["decision"].values()), *notes(summary)]


def notes(summary: Summary) -> Iterator[str]:
    """Yield what a reader must know beside the headlines."""
    guard, sample, clean = summary["guard"], summary["sample"], summary["clean"]
    if guard["harmless"]:
        yield (
            f"Only images of other classes were attacked, toward a harmless label "
            f"({', '.join(guard['harmless'])}). With no attack at all, "
            + (
                f"{describe(clean['passes_unattacked'])} of them pass as harmless."
                if clean["passes_unattacked"]["total"]
                else "some may pass as harmless; labels are needed to count them."
            )
        )
    yield from _about_sentinel(summary)
    if not guard["gradients"]:
        yield (
            "The model gives no gradients, so it was attacked only by Square's random search"
            f"{' and by transfer' * summary['transfer_tried']}. An attacker who can take its "
            "gradients will do better."
        )
    if not sample["own_copy"]:
        yield "No attacker with a guard of their own was tried. That needs images to spare."
    if not summary["transfer_tried"]:
        yield (
            "No attack was transferred from another model. To try one, give that model with "
            "transfer_from= (--transfer-from)."
        )
    if sample["stopped_by"] != "count":
        why = "its time was up" if sample["stopped_by"] == "time" else "the limit was decided"
        yield (
            f"The audit stopped after {sample['attacked']:,} of {sample['planned']:,} images, "
            f"since {why}. The intervals allow for that."
        )
    if sample["skipped"]:
        yield (
            f"There was no time for {len(sample['skipped'])} of the lesser attacks and checks, so "
            "evasion may be higher."
        )
    if summary["masked_gradients"]:
        yield "A check for masked gradients failed, so robustness may be overstated."
    if clean["labels"] != "given":
        yield "There were no labels, so the model's own predictions stood in for them."


def _about_sentinel(summary: Summary) -> Iterator[str]:
    if not summary["guard"]["sentinel"]:
        yield (
            "The guard has no robust sentinel. To resist an attacker who knows it, train one "
            "with `meetsafe harden`."
        )
    if proof := summary["certificate"]:
        yield (
            f"Proven: no attack at {summary['threat']['text']} evades on more than "
            f"{describe(proof['bound'])}. On each other image, a try passes with a chance of at "
            f"most 1 in {1 / proof['chance']:,.0f}, at {1 - proof['risk']:.1%} confidence."
        )
    if (alone := summary["sentinel_alone"]) and alone["no_right_answer"]["total"]:
        yield (
            f"The sentinel alone, as a classifier that rejects its least sure answers, is evaded "
            f"on {describe(alone['evasion'])}, and the guard on "
            f"{alone['guard_evasion']['value']:.1%} of the same images. Of the clean images, "
            f"{alone['no_right_answer']['value']:.1%} get no right answer from it, and "
            f"{summary['clean']['no_right_answer']['value']:.1%} from the guard."
        )
