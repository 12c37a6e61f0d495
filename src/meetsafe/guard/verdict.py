"""What a guard says about images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.labels import Classes
from meetsafe.guard.scorer import Scorer, Scores

Row = dict[str, Any]

ROW_COLUMNS = ("label", "flagged", "p_value", "score")
SHOWN_ROWS = 10


@dataclass(frozen=True, repr=False)
class Verdict:
    """A guard's answer, with one entry for each image.

    It can be indexed as a tensor can, and the result is again a verdict. Iterating gives its
    `rows`.

    Attributes:
        label: The class that the model predicts.
        flagged: Whether the image looks attacked, which is when `p_value <= alarm_rate`.
        p_value: The share of held-out clean images that score at least as high, counting this one.
        score: A number that is higher for a more suspicious image.
        logits: The model's logits, shaped (N, classes).
        signals: The value of each signal and sentinel, by name.
        signal_index: For a flagged image, the place in `signals` of the one behind the flag.
        seen: The share of the picture's area that the model saw. The rest was cropped away.
        frames: The number of frames or pages, which is 1 for a still image.
        frame: The most suspicious frame, counted from 0. The flag and the score are its own.
        frame_labels: Whether any frame has each class as its label, shaped (N, classes).
        classes: The model's classes.
        files: The name of each image, or None if no image has a name.
        sentinel_label: The class that the sentinel behind the flag sees, or else the first
            sentinel. It is None if the guard has no sentinel.
    """

    label: Tensor
    flagged: Tensor
    p_value: Tensor
    score: Tensor
    logits: Tensor
    signals: dict[str, Tensor]
    signal_index: Tensor
    seen: Tensor
    frames: Tensor
    frame: Tensor
    frame_labels: Tensor
    classes: Classes
    files: Sequence[str] | None = None
    sentinel_label: Tensor | None = None

    @staticmethod
    def of(scores: Scores, scorer: Scorer) -> "Verdict":
        """Name the scorer's values, and find the signal behind each flag."""
        names, index = scorer.names, scores.flagged.long()
        runs = [(name, len(list(run))) for name, run in groupby(names)]
        blocks = scores.values.split([width for _, width in runs], 1)
        signals = {name: block.squeeze(1) for (name, _), block in zip(runs, blocks, strict=True)}
        if scores.flagged.any():
            column = scorer.most_unusual(scores.values.to(scorer.classifier.device)).cpu()
            index = torch.tensor([list(signals).index(name) for name in names])[column]
        count, classes = len(index), scorer.classifier.classes
        verdict = Verdict(
            *scores[:5],
            signals,
            index,
            seen=torch.ones(count, dtype=torch.float64),
            frames=torch.ones_like(index),
            frame=torch.zeros_like(index),
            frame_labels=scores.label[:, None] == torch.arange(classes.count),
            classes=classes,
        )
        if not scorer.sentinels:
            return verdict
        owners = {name: place for place, each in enumerate(scorer.sentinels) for name in each.names}
        owner = torch.tensor([owners.get(name, 0) for name in signals])[index] * scores.flagged
        label = scores.sentinel_labels.gather(1, owner[:, None])[:, 0]
        return replace(verdict, sentinel_label=label)

    def __len__(self) -> int:
        return len(self.label)

    def __bool__(self) -> bool:
        raise ValueError("a Verdict is neither true nor false; test `.flagged`")

    def __getitem__(self, which: Any) -> "Verdict":
        """Select images by a number, a slice, a list of numbers or a mask."""
        if isinstance(which, str):
            raise TypeError(f"a Verdict is indexed by image; for a column, write verdict.{which}")
        # NumPy also takes negative steps and pandas masks, but would take a tensor for a number.
        which = which.cpu().numpy() if isinstance(which, Tensor) else which
        rows = np.arange(len(self))[which].flatten()
        files = None if self.files is None else [self.files[row] for row in rows]
        return _combined([self], lambda columns: columns[0][torch.from_numpy(rows)], files)

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def __repr__(self) -> str:
        table: list[tuple[str, ...]] = [("image", "label", "flagged", "p_value", "signal")]
        for place, row in enumerate(self[:SHOWN_ROWS]):
            label = f"{row['label']} {row.get('class_name', '')}"
            cells = row.get("file", place), label, row["flagged"], f"{row['p_value']:.4f}"
            table.append((*map(str, cells), row["signal"] or ""))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        more = [f"... and {len(self) - SHOWN_ROWS:,} more"] * (len(self) > SHOWN_ROWS)
        title = f"Verdict: {int(self.flagged.sum()):,} of {len(self):,} flagged"
        return "\n".join([title, *lines, *more])

    @property
    def fired(self) -> list[str | None]:
        """The signal behind each flag, and None for an image that passed."""
        names = list(self.signals)
        pairs = zip(self.signal_index.tolist(), self.flagged.tolist(), strict=True)
        return [names[index] if flagged else None for index, flagged in pairs]

    def rows(self, classes: Classes | None = None) -> Iterator[Row]:
        """Give the verdict as plain values, as `scan` writes them.

        Args:
            classes: Classes to take the names from, in place of the model's.

        Returns:
            A dictionary for each image, with `label`, `flagged`, `p_value`, `score` and `signal`.
            It also has `class_name` if the names are known. With a sentinel it has
            `sentinel_label`, and then `sentinel_class_name` too. A cropped picture has `seen`, and
            an animation has `frames`, `frame` and the list `frame_labels`.
        """
        classes = classes or self.classes
        columns = {name: getattr(self, name).tolist() for name in ROW_COLUMNS}
        others = None if self.sentinel_label is None else self.sentinel_label.tolist()
        shares, counts = self.seen.tolist(), self.frames.tolist()
        for place, signal in enumerate(self.fired):
            row: Row = {} if self.files is None else {"file": self.files[place]}
            row |= {name: values[place] for name, values in columns.items()} | {"signal": signal}
            if classes.names:
                row["class_name"] = classes.name(row["label"])
            if others is not None:
                row["sentinel_label"] = others[place]
                if classes.names:
                    row["sentinel_class_name"] = classes.name(others[place])
            if shares[place] < 1:
                row["seen"] = float(f"{shares[place]:.3g}")
            if counts[place] > 1:
                row["frames"], row["frame"] = counts[place], int(self.frame[place])
                row["frame_labels"] = self.frame_labels[place].nonzero()[:, 0].tolist()
            yield row

    def to_pandas(self) -> Any:
        """Give the verdict as a pandas DataFrame.

        Returns:
            The `rows`, with `seen` and `frames` filled in for every image.

        Raises:
            ImportError: pandas is not installed.
        """
        import pandas

        table = pandas.DataFrame(list(self), columns=None if len(self) else ROW_COLUMNS)
        return table.assign(seen=self.seen.tolist(), frames=self.frames.tolist())

    @staticmethod
    def joined(parts: Sequence["Verdict"], device: torch.device | str) -> "Verdict":
        """Concatenate verdicts of one guard.

        Args:
            parts: At least one verdict.
            device: Where to put the tensors. MPS has no float64, so it gets float32.

        Returns:
            One verdict with all the images, in order.
        """
        device = torch.device(device)
        if len(parts) == 1 and parts[0].label.device == device:
            return parts[0]

        def join(pieces: list[Tensor]) -> Tensor:
            whole = torch.cat(pieces)
            narrow = device.type == "mps" and whole.is_floating_point()
            return (whole.float() if narrow else whole).to(device)

        if all(part.files is None for part in parts):
            return _combined(parts, join, None)
        files = chain(*(part.files or [""] * len(part) for part in parts))
        return _combined(parts, join, [name or f"image {row}" for row, name in enumerate(files)])


def _combined(
    parts: Sequence[Verdict], combine: Callable[[list[Tensor]], Tensor], files: list[str] | None
) -> Verdict:
    """Return a verdict in which each tensor is made from the same tensor of all the parts."""
    first = parts[0]
    names = [each.name for each in fields(first) if isinstance(getattr(first, each.name), Tensor)]
    columns: Row = {name: combine([getattr(part, name) for part in parts]) for name in names}
    signals = {name: combine([part.signals[name] for part in parts]) for name in first.signals}
    return replace(first, signals=signals, files=files, **columns)
