"""Which attacks a comparison runs, and how hard."""

from dataclasses import replace

from meetsafe.attacks.adaptive import HingeSearch
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.channels import through
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.registry import ATTACKS
from meetsafe.auditing.trials import Effort
from meetsafe.comparing.cells import Method
from meetsafe.data.geometry import Geometry

# Each attack's steps at the default effort. Those with None keep their own settings.
STEPS = {
    "fgsm": None,
    "pgd": 40,
    "apgd": 50,
    "deepfool": None,
    "ddn": 60,
    "perc-al": 100,
    "shadow": 60,
    "square": 500,
    "diverse": 20,
    "smooth": 20,
    "augmented": 20,
    "coarse": 20,
    "universal": 100,
    "patch": 40,
    "spatial": None,
    "corruption": None,
}
JPEG = "jpeg:75"
# A smaller image has no room for a patch.
FEWEST_PATCH_PIXELS = 8 * 8


def unaware_methods(
    budget: Budget, geometry: Geometry, effort: Effort, *, gradients: bool
) -> tuple[dict[str, Method], dict[str, Method]]:
    """Return the attacks on the bare model whose images stay within the budget, and the others."""
    attacks = {
        name: ATTACKS.make(name, **{"steps": effort.scaled(steps)} if steps else {})
        for name, steps in STEPS.items()
        if name != "patch" or geometry.height * geometry.width >= FEWEST_PATCH_PIXELS
    }
    attacks |= {"cw": effort.cw} | {name: ATTACKS.make(name) for name in ATTACKS.added}
    within, beyond = {}, {}
    for name, attack in attacks.items():
        if attack.needs_gradients and not gradients:
            continue
        if isinstance(attack, OwnBudget):
            beyond[name] = Method(attack, Budget(budget.norm))
        elif geometry.channels == 3 or not attack.needs_colour:
            within[name] = Method(attack, budget)
    if gradients and geometry.channels in {1, 3}:
        beyond[f"pgd ({JPEG})"] = Method(through(attacks["pgd"], JPEG), budget)
    return within, beyond


def informed_methods(budget: Budget, effort: Effort, *, gradients: bool) -> dict[str, Method]:
    """Return the searches on a whole guard, in running order."""
    if not gradients:
        return {"adaptive": Method(replace(effort.adaptive, gradients=False), budget)}
    floats = replace(budget, quantised=False)
    return {
        "adaptive": Method(effort.adaptive, budget),
        "cw with eq. 8": Method(effort.cw, budget),
        "adaptive (float)": Method(replace(effort.adaptive, queries=0), floats),
        "a longer search": Method(HingeSearch(effort.scaled(400)), budget),
    }
