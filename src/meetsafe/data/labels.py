"""Labels as indices of the model's outputs."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.arrays import label_array
from meetsafe.data.folders import LABEL_FILE
from meetsafe.data.label_file import read_label_file
from meetsafe.data.sources import FileSource, Source
from meetsafe.support.feedback import short_list, warn

# 3 also comes as 3.0, 3,00 or 3.0e+00, but 1,000 and 1.000 could be a thousand.
NUMBER = re.compile(r"(?!.*[.,]000$)[+-]?[0-9]+([.,][0-9]*)?(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Classes:
    """A model's outputs. Each name may list synonyms, separated by commas."""

    count: int
    names: Sequence[str] | None = None

    def name(self, index: int) -> str:
        return self.names[index].split(",")[0] if self.names else str(index)

    def index_by_name(self) -> dict[str, int]:
        """Map each unambiguous name or synonym to its class. A full name wins over a synonym."""
        owners: dict[str, set[int]] = {}
        for index, name in enumerate(self.names or ()):
            for synonym in (name, *name.split(",")):
                owners.setdefault(_name_key(synonym), set()).add(index)
        whole = [_name_key(name) for name in self.names or ()]
        counts = Counter(whole)
        found = {name: min(indices) for name, indices in owners.items() if len(indices) == 1}
        return found | {name: index for index, name in enumerate(whole) if counts[name] == 1}


@dataclass(frozen=True)
class Labels:
    """A class index for each image.

    `text_order` is how ImageFolder would number the folders. `names` has a name for each class,
    if the images came with one.
    """

    indices: Tensor
    text_order: Tensor | None = None
    names: Sequence[str] | None = None

    def __getitem__(self, rows: Any) -> "Labels":
        other = None if self.text_order is None else self.text_order[rows]
        return Labels(self.indices[rows], other, self.names)

    def note_absent(self, classes: Classes) -> None:
        if absent := sorted(set(range(classes.count)) - set(self.indices.tolist())):
            warn(
                f"{len(absent)} of the model's {classes.count} classes have no image: "
                f"{short_list(map(classes.name, absent))}"
            )

    def check_against(self, predicted: Tensor, classes: Classes) -> None:
        """Warn of any sign that these labels do not number the classes as the model does."""
        accuracy = float((predicted == self.indices).double().mean())
        if self.text_order is not None:
            other = float((predicted == self.text_order).double().mean())
            if other > accuracy:
                warn(
                    f"folder names were read as class indices (accuracy {accuracy:.1%}), but in "
                    f"text order, as ImageFolder numbers them, accuracy is {other:.1%}; rename "
                    "the folders to the model's indices"
                )
        chance = 1 / classes.count
        if accuracy < chance + 0.15 * (1 - chance):
            warn(
                f"accuracy on these labels is {accuracy:.1%}, near chance ({chance:.1%}); check "
                "the class order, the weights, and the model's mean and std"
            )


def _name_key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _text_order(names: Sequence[str]) -> Tensor:
    order = {name: index for index, name in enumerate(sorted(set(names)))}
    return torch.tensor([order[name] for name in names])


def _whole_number(text: str) -> int | None:
    match = NUMBER.fullmatch(text.strip().removeprefix("'"))
    value = float(match[0].replace(",", ".")) if match else math.nan
    return int(value) if value.is_integer() else None


def _indices_of(texts: Iterable[str], classes: Classes) -> dict[str, int | None]:
    """Map each text to a class index. Numbers are first tried as names if any text is a name."""
    numbers = {text: _whole_number(text) for text in set(texts)}
    by_name = classes.index_by_name() if None in numbers.values() else {}
    return {text: by_name.get(_name_key(text), number) for text, number in numbers.items()}


def class_indices(labels: Any, count: int, classes: Classes, what: str = "labels") -> Tensor:
    """Check `count` labels, given as numbers or class names, and return them as indices."""
    values = label_array(labels)
    if values.shape not in {(count,), (count, 1)}:
        raise ValueError(f"{what}: expected {count}, one an image, but got shape {values.shape}")
    values = values.reshape(count)
    if values.dtype.kind in "US":
        found = _indices_of(values.astype(str).tolist(), classes)
        if unknown := sorted(text for text, index in found.items() if index is None):
            raise ValueError(
                f"{what}: {short_list(map(repr, unknown))} is neither a class index nor a name "
                "of exactly one of the model's classes"
            )
        values = np.array([found[text] for text in values.astype(str).tolist()])
    if values.dtype.kind not in "iufb":
        raise ValueError(f"{what} must be class indices or names, not {values.dtype}")
    if (wrong := values[~np.isin(values, np.arange(classes.count))]).size:
        raise ValueError(
            f"{what} must be whole numbers from 0 to {classes.count - 1}, the model's classes; "
            f"got {short_list(f'{value:g}' for value in np.unique(wrong))}"
        )
    return torch.from_numpy(values.astype(np.int64))


def _own_labels(source: Source) -> tuple[Any, str]:
    """Return the labels in a label file or beside the images, if any, and where they are from."""
    if isinstance(source, FileSource) and (sheet := source.label_file()):
        return read_label_file(sheet.path, source.paths, sheet.content), f"{sheet.path}: labels"
    labels = source.labels()
    # Hugging Face gives -1 to every image of a split whose labels are secret.
    if labels is not None and source.class_names() and all(label == -1 for label in labels):
        labels = None
    return labels, "labels"


def _class_folders(source: Source) -> list[str] | None:
    if not isinstance(source, FileSource) or source.folder is None:
        return None
    places = [path.relative_to(source.folder).parts for path in source.paths]
    return None if any(len(parts) == 1 for parts in places) else [parts[0] for parts in places]


def classes_in(source: Source, given: Any) -> Classes:
    """Return the classes of a model trained on these images. Names are sorted as text."""
    labels = _own_labels(source)[0] if given is None else given
    if given is None and labels is not None and (known := source.class_names()):
        return Classes(len(known), list(known))
    labels = _class_folders(source) if labels is None else labels
    if labels is None:
        raise ValueError(
            f"training needs labels: class folders, a {LABEL_FILE}, or 'labels' in an .npz"
        )
    texts = np.unique(label_array(labels).astype(str)).tolist()
    numbers = list(_indices_of(texts, Classes(0)).values())
    if None not in numbers:
        classes = Classes(1 + max(number or 0 for number in numbers))
    else:
        names = sorted({_name_key(text): text for text in texts}.values())
        classes = Classes(len(names), names)
    if len(texts) < 2 or not 2 <= classes.count <= MAX_CLASSES:
        raise ValueError(
            f"training needs 2 to {MAX_CLASSES:,} classes; the labels are {short_list(texts)}"
        )
    return classes


def _in_text_order(names: Sequence[str], what: str) -> Labels:
    warn(f"{what} are numbered in text order: {short_list(sorted(set(names)))}")
    return Labels(_text_order(names), names=sorted(set(names)))


def _named_numbers(labels: Any, count: int, names: Sequence[str], classes: Classes) -> Labels:
    """Return the labels of a data set that names its numbers. Names that the model knows win."""
    numbers = class_indices(labels, count, Classes(len(names), names))
    has_words = any(_whole_number(name) is None for name in names)
    by_name = classes.index_by_name() if has_words else {}
    indices = torch.tensor([by_name.get(_name_key(name), -1) for name in names])[numbers]
    if (indices >= 0).all():
        return Labels(indices)
    fitting = list(names) if has_words and len(names) == classes.count else None
    return Labels(class_indices(numbers, count, classes), names=fitting)


def _folder_labels(source: Source, classes: Classes) -> Labels | None:
    if (names := _class_folders(source)) is None:
        return None
    found = list(map(_indices_of(names, classes).__getitem__, names))
    if all(index is not None and 0 <= index < classes.count for index in found):
        numbered = all(_whole_number(name) is not None for name in names)
        return Labels(torch.tensor(found), _text_order(names) if numbered else None)
    if len(set(names)) == classes.count:
        return _in_text_order(names, "class folders")
    warn(
        f"the folders {short_list(sorted(set(names)))} do not match the model's {classes.count} "
        f"classes and give no labels; for labels, name them by class index or add a {LABEL_FILE}"
    )
    return None


def find_labels(source: Source, given: Any, classes: Classes) -> Labels | None:
    """Return the labels given, or else those that came with the images, if any."""
    if given is not None:
        return Labels(class_indices(given, len(source), classes))
    labels, what = _own_labels(source)
    if labels is None:
        return _folder_labels(source, classes)
    if names := source.class_names():
        return _named_numbers(labels, len(source), names, classes)
    if not classes.names and all(isinstance(label, str) for label in labels):
        words = set(labels)
        is_distinct = len(words) == len(set(map(_name_key, words))) == classes.count
        if is_distinct and all(_whole_number(word) is None for word in words):
            return _in_text_order(labels, what)
    return Labels(class_indices(labels, len(source), classes, what))
