"""Giving a classifier the names of its classes, and reading which of them are harmless."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from meetsafe.data.labels import Classes, Labels, class_indices, find_labels
from meetsafe.data.sources import Source
from meetsafe.models.classifier.core import Classifier
from meetsafe.models.classifier.execution import Execution
from meetsafe.support.feedback import short_list, warn

ClassList = str | int | Sequence[str | int]

# Names that came with the images are checked on about this many of them.
SAMPLE = 100
# A class with fewer images than this in the sample says nothing about the order.
FEWEST = 3


def named(
    classifier: Classifier, source: Source, names: Sequence[str] | None, labels: Any = None
) -> tuple[Classifier, Labels | None]:
    """Return the classifier with class names, and the labels that were given or found.

    The names are the given ones, or else the model's own, or else those that came with the images.

    Raises:
        ValueError: The given names are not one for each class, or the labels do not fit them.
    """
    if names is not None:
        classifier = _with_names(classifier, _checked(names, classifier.classes.count))
    known = find_labels(source, labels, classifier.classes)
    if classifier.classes.names or known is None or known.names is None:
        return classifier, known
    if _is_models_order(classifier, source, known):
        return _with_names(classifier, known.names), known
    warn(
        f"the model does not seem to number its classes as {short_list(known.names)}, so they "
        "stay unnamed; give the names in its order with class_names= (--class-names)"
    )
    return classifier, known


def harmless_classes(given: ClassList | None, classes: Classes) -> tuple[int, ...]:
    """Return the sorted indices of classes that are given by name or index.

    Raises:
        ValueError: A class is unknown, or no class or every class is given.
    """
    if given is None:
        return ()
    listed = [str(each) for each in np.atleast_1d(np.asarray(given, dtype=object))]
    try:
        indices = sorted(set(class_indices(listed, len(listed), classes, "harmless").tolist()))
    except ValueError as error:
        hint = (
            f"the classes are {short_list(map(classes.name, range(classes.count)))}"
            if classes.names
            else "to use names, give them all with class_names= (--class-names)"
        )
        raise ValueError(f"{error}; {hint}") from error
    if not 0 < len(indices) < classes.count:
        raise ValueError("harmless must hold some of the classes, but not all of them")
    return tuple(indices)


def _with_names(classifier: Classifier, names: Sequence[str]) -> Classifier:
    return replace(classifier, model=replace(classifier.model, class_names=tuple(names)))


def _checked(given: Sequence[str], count: int) -> tuple[str, ...]:
    if isinstance(given, str) or not all(isinstance(name, str) and name.strip() for name in given):
        raise ValueError(f"class_names must be a list of names, not {given!r}")
    names = tuple(str(name).strip() for name in given)
    if len(names) != count:
        raise ValueError(f"the model has {count} classes, but class_names has {len(names)}")
    if repeated := [name for name, times in Counter(names).items() if times > 1]:
        warn(f"class_names repeats {short_list(repeated)}; give such a class by its index")
    return names


def _is_models_order(classifier: Classifier, source: Source, labels: Labels) -> bool:
    """Whether the model is mostly right, and gives no class's images mostly to one other class."""
    rows = np.random.default_rng(classifier.seed).permutation(len(source))[:SAMPLE]
    quick = classifier.run_with(Execution(channels_last=True))
    predicted, truth = quick.predict(classifier.images(source)[rows]), labels.indices[rows]
    sizes = torch.bincount(truth).tolist()
    mistakes = Counter(
        pair for pair in zip(truth.tolist(), predicted.tolist(), strict=True) if pair[0] != pair[1]
    )
    swapped = any(count >= max(FEWEST, 0.6 * sizes[own]) for (own, _), count in mistakes.items())
    return not swapped and 2 * mistakes.total() < len(rows)
