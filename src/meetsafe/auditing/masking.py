"""Checks for masked gradients, which make attacks fail for the wrong reason.

They follow Athalye et al. 2018, https://arxiv.org/abs/1802.00420
"""

from collections.abc import Callable, Sequence
from typing import TypedDict

from torch import Tensor

from meetsafe.auditing import trials
from meetsafe.auditing.outcomes import Outcome, on_any

# Random starts and 8-bit rounding change a few outcomes by chance, so this many are tolerated.
TOLERATED_SHARE, TOLERATED_IMAGES = 0.02, 1
ENOUGH_SURVIVORS = 5

Result = tuple[bool | None, str]


class Check(TypedDict):
    """`passed` is None if the check could not have failed, and so tested nothing."""

    name: str
    passed: bool | None
    detail: str


def _rare(hits: Tensor, what: str, telling: Tensor | None = None) -> Result:
    """Pass if hardly any image is among the `hits`. Only `telling` images count as a test."""
    passed = int(hits.sum()) <= max(TOLERATED_IMAGES, TOLERATED_SHARE * len(hits))
    if passed and (len(hits) if telling is None else int(telling.sum())) <= TOLERATED_IMAGES:
        return None, "too few images were of use to this check"
    return passed, f"{int(hits.sum())} of {len(hits)} images {what}"


def _only(weak: Tensor, strong: Tensor, rows: Tensor, what: str) -> Result:
    """Pass if the attack that should be the weaker one hardly ever wins alone."""
    return _rare((weak & ~strong)[rows], what, (weak | strong)[rows])


def _helps(before: Tensor, after: Tensor, wider: Outcome, least: float) -> Result:
    """Pass if `after` wins on over a share `least` of what `before` left."""
    held = ~before & wider.sampled
    survivors, fallen = int(held.sum()), int((after & held).sum())
    if survivors < ENOUGH_SURVIVORS:
        return None, f"{survivors} images held, and this check needs {ENOUGH_SURVIVORS}"
    detail = f"{fallen} of the {survivors} images that held fell at {wider.trial.budget}"
    return fallen > least * survivors, detail


def checks(outcomes: Sequence[Outcome], dead_gradients: Tensor | None) -> list[Check]:
    """Return every check, with whether it passed. A model with no gradients has no checks."""
    if dead_gradients is None:
        return []
    named = {outcome.trial.name: outcome for outcome in outcomes}
    # Only attacks that follow the model's own gradients within the budget vouch for them.
    by_gradient = on_any(
        o.fooled
        for name, o in named.items()
        if (o.trial.role, o.trial.attacker) == ("row", trials.UNAWARE)
        and not (o.trial.channel or o.trial.own_budget)
        and name not in {trials.SQUARE, trials.TRANSFER}
    )
    iterated = on_any(named[name].fooled for name in (trials.PGD, trials.APGD) if name in named)
    adaptive, square = named[trials.ADAPTIVE].evaded, "fell only to Square"
    # Each check has the trial that it needs, and what it makes of that trial's outcome.
    tests: dict[str, tuple[str, Callable[[Outcome], Result]]] = {
        "Gradients are not zero": (
            trials.FGSM,
            lambda o: _rare(dead_gradients, "have a zero or NaN loss gradient"),
        ),
        "Square does not beat gradients on the model": (
            trials.SQUARE,
            lambda o: _only(o.fooled, by_gradient, o.sampled, square),
        ),
        "Square does not beat gradients on the guard": (
            trials.GRADIENTS_ONLY,
            lambda o: _only(adaptive, o.evaded, o.sampled, square),
        ),
        "Many steps do as well as one": (
            trials.FGSM,
            lambda o: _only(o.fooled, iterated, o.sampled, "fell to FGSM but not to PGD or APGD"),
        ),
        "The adaptive search has converged": (
            trials.MORE_STEPS,
            lambda o: _rare(
                (o.evaded & ~adaptive)[o.sampled],
                "fell only to a search four times as long",
                ~adaptive[o.sampled],
            ),
        ),
        "More budget does better on the model": (
            trials.OVERWHELMING_BUDGET,
            lambda o: _helps(named[trials.PGD].fooled, o.fooled, o, 0.5),
        ),
        "More budget does better on the guard": (
            trials.MORE_BUDGET,
            lambda o: _helps(adaptive, o.evaded, o, 0),
        ),
    }
    found = []
    for name, (needed, test) in tests.items():
        passed, detail = test(named[needed]) if needed in named else (None, "there was no time")
        found.append(Check(name=name, passed=passed, detail=detail))
    return found
