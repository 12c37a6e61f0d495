"""Attacking a model or a guard."""

import inspect
from typing import Any, Unpack

import numpy as np
from torch import Tensor

from meetsafe.api.options import AttackOptions, checked_seed, sorted_options
from meetsafe.attacks.base import AttackResult
from meetsafe.attacks.budget import Budget
from meetsafe.attacks.campaign import Campaign
from meetsafe.attacks.channels import through
from meetsafe.attacks.field.common import OwnBudget
from meetsafe.attacks.losses import Goal
from meetsafe.attacks.objective import Objective, Unguarded
from meetsafe.attacks.registry import ATTACKS
from meetsafe.data.labels import class_indices, find_labels
from meetsafe.data.sources import Source, single_source
from meetsafe.guard.core import Guard, judge_of
from meetsafe.guard.objective import Guarded
from meetsafe.models.classifier import Classifier, InputOptions, plain_mode, wrap
from meetsafe.models.classifier.naming import ClassList, harmless_classes
from meetsafe.models.names import ModelLike
from meetsafe.support.feedback import warn

LABEL_SAMPLE = 200


def labels_or_predictions(
    classifier: Classifier, source: Source, given: Any
) -> tuple[Tensor, bool]:
    """Return a class for each image, and whether these are real labels."""
    images = classifier.images(source)
    if (labels := find_labels(source, given, classifier.classes)) is None:
        warn("no labels were found, so the model's own predictions stand in for them")
        return classifier.predict(images), False
    if given is None:
        # Labels that were found, not given, may number the classes in another way.
        sample = images[:: -(-len(images) // LABEL_SAMPLE)]
        labels[sample.rows].check_against(classifier.predict(sample), classifier.classes)
    return labels.indices, True


def _allowed(objective: Objective, harmless: ClassList | None, target: Any) -> tuple[int, ...]:
    """Return the classes that count as a win, or none if every wrong class does."""
    if harmless is None:
        return objective.harmless if target is None else ()
    if target is not None:
        raise ValueError("give target or harmless, not both")
    return harmless_classes(harmless, objective.classifier.classes)


@plain_mode()
def campaign(
    model: ModelLike | Guard, images: Any, labels: Any = None, method: str = "pgd", **options: Any
) -> Campaign:
    """Check the arguments of `attack`, and return its work ready to run a batch at a time."""
    # The keyword arguments that all attacks share have their defaults in `attack`'s signature.
    defaults = inspect.unwrap(attack).__kwdefaults__
    shared = {name: options.pop(name, default) for name, default in defaults.items()}
    about_model, own = sorted_options(options, ATTACKS, method, InputOptions.__annotations__)
    search, seed = ATTACKS.make(method, **own), checked_seed(shared["seed"])
    norm = shared["norm"] or search.norms[0]
    budget = Budget.parse(norm, shared["eps"], quantised=shared["quantise"])
    if isinstance(search, OwnBudget):
        if budget.bounded:
            raise ValueError(
                f"{method} has a budget of its own ({search.describe()}), which its options "
                "change; leave eps out"
            )
    elif not budget.bounded and search.needs_budget:
        raise ValueError(f"{method} needs a budget: give eps, such as 8/255 (linf) or 0.5 (l2)")
    elif not budget.bounded and budget.norm not in search.norms:
        raise ValueError(f"{method} works in {search.norms[0]}; in {budget.norm} it needs an eps")
    if (channel := shared["channel"]) is not None:
        search = through(search, channel)
    objective: Objective
    if isinstance(model, Guard):
        if about_model:
            raise ValueError(f"a guard has its own {', '.join(about_model)}; leave that out")
        objective = Guarded(judge_of(model))
        source = single_source(images, objective.classifier.geometry.channels)
    else:
        bare, source = wrap(model, images, seed=seed, **about_model)
        objective = Unguarded(bare)
    classifier = objective.classifier
    if search.needs_colour and classifier.geometry.channels != 3:
        raise ValueError(f"{method} measures colour, so it needs a model that takes RGB images")
    if search.needs_gradients and not classifier.has_gradients:
        problem = (
            f"{method} needs gradients, and the model gives none; use square, or transfer from a "
            "model that has them (--set source=NAME)"
        )
        if classifier.model.no_gradients:
            raise ValueError(problem)
        warn(problem)
    (truth, _), targets = labels_or_predictions(classifier, source, labels), None
    if (target := shared["target"]) is not None:
        each = [target] * len(source) if np.ndim(target) == 0 else target
        targets = class_indices(each, len(source), classifier.classes, "target")
    goal = Goal(truth, targets, allowed=_allowed(objective, shared["harmless"], target))
    if not goal.possible.any():
        raise ValueError(
            "every image has a harmless label, so there is nothing to attack; give images of the "
            "other classes"
        )
    exact, key_known = shared["exact"], shared["key_known"]
    return Campaign(
        search, objective, classifier.images(source), goal, budget, seed, exact, key_known
    )


@plain_mode()
def attack(
    model: ModelLike | Guard,
    images: Any,
    labels: Any = None,
    method: str = "pgd",
    *,
    norm: str | None = None,
    eps: float | str | None = None,
    target: Any = None,
    harmless: ClassList | None = None,
    channel: str | None = None,
    seed: int = 0,
    quantise: bool = True,
    exact: bool = False,
    key_known: bool = False,
    **options: Unpack[AttackOptions],
) -> AttackResult:
    """Attack a model or a guard. On a guard, a success must also pass without a flag.

    Args:
        model: A model as for `fit`, or a guard.
        images: The images to attack, in any form that `fit` takes.
        labels: The true classes. By default they are those that came with the images, or else the
            model's predictions.
        method: The name of an attack.
        norm: "linf" or "l2". By default it is the attack's usual one.
        eps: The budget in [0, 1] pixel units, such as 0.5 or "8/255". A least-norm attack needs
            none, and one with a budget of its own, such as "patch", refuses it.
        target: A class to reach, or one for each image.
        harmless: Classes, by name or index, of which any one must be reached. Images that already
            have such a label are left alone, and do not count as successes. By default they are the
            guard's own harmless classes, unless there is a target.
        channel: What happens to the result before the model gets it: "jpeg:75" saves it as JPEG,
            "resize:1" enlarges it by a pixel, and "size:320" makes the attack at that size.
        seed: The seed for random starts.
        quantise: Keep results on the 8-bit grid, so that they survive being saved as PNG.
        exact: Search on the model itself, not on a faster copy. Success is exact either way.
        key_known: For a random model or a keyed guard, search on the very draws that judge.
        **options: The attack's own options, such as `steps`, and a model's `InputOptions`.

    Returns:
        The attacked images, whether each one succeeded, and its distance from the clean image.

    Raises:
        ValueError: An option or the budget is wrong, or an image cannot be read.
    """
    given: dict[str, Any] = {"norm": norm, "eps": eps, "target": target, "channel": channel}
    given |= {"harmless": harmless}
    given |= {"seed": seed, "quantise": quantise, "exact": exact, "key_known": key_known}
    planned = campaign(model, images, labels, method, **given, **options)
    return planned.run(images.device if isinstance(images, Tensor) else "cpu")
