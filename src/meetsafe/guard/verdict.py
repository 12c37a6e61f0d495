"""What a guard says about images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from meetsafe.data.labels import Classes
from meetsafe.guard.scorer import Scorer, Scores

Row = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    """A guard's answer, with one entry for each image.

    Attributes:
        label: The class that the model predicts.
        flagged: Whether the image looks attacked, which is when `p_value <= alarm_rate`.
        p_value: The share of held-out clean images that score at least as high, counting this one.
        score: A number that is higher for a more suspicious image.
        logits: The model's logits, shaped (N, classes).
        signals: The value of each signal and sentinel, by name.
        signal_index: For a flagged image, the place in `signals` of the one behind the flag.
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
        if not scorer.sentinels:
            return Verdict(*scores[:5], signals, index)
        owners = {name: place for place, each in enumerate(scorer.sentinels) for name in each.names}
        owner = torch.tensor([owners.get(name, 0) for name in signals])[index] * scores.flagged
        seen = scores.sentinel_labels.gather(1, owner[:, None])[:, 0]
        return Verdict(*scores[:5], signals, index, seen)

    def __len__(self) -> int:
        return len(self.label)

    def __bool__(self) -> bool:
        raise ValueError("a Verdict is neither true nor false; test `.flagged`")

    @property
    def fired(self) -> list[str | None]:
        """The signal behind each flag, and None for an image that passed."""
        names = list(self.signals)
        pairs = zip(self.signal_index.tolist(), self.flagged.tolist(), strict=True)
        return [names[index] if flagged else None for index, flagged in pairs]

    def rows(self, classes: Classes) -> Iterator[Row]:
        """Give the verdict as plain values, as `scan` writes them.

        Args:
            classes: The model's classes, which may have names.

        Returns:
            A dictionary for each image, with `label`, `flagged`, `p_value`, `score` and `signal`.
            It also has `class_name` if the names are known. With a sentinel it has
            `sentinel_label`, and then `sentinel_class_name` too.
        """
        columns = (self.label, self.flagged, self.p_value, self.score)
        seen = [None] * len(self) if self.sentinel_label is None else self.sentinel_label.tolist()
        lists = [column.tolist() for column in columns]
        for *values, signal, other in zip(*lists, self.fired, seen, strict=True):
            row = dict(zip(("label", "flagged", "p_value", "score"), values, strict=True))
            row["signal"] = signal
            if classes.names:
                row["class_name"] = classes.name(row["label"])
            if other is not None:
                row["sentinel_label"] = other
                if classes.names:
                    row["sentinel_class_name"] = classes.name(other)
            yield row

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

        signals = {name: join([p.signals[name] for p in parts]) for name in parts[0].signals}
        names = [
            each.name
            for each in fields(Verdict)
            if isinstance(getattr(parts[0], each.name), Tensor)
        ]
        columns = {name: join([getattr(p, name) for p in parts]) for name in names}
        return Verdict(signals=signals, **columns)
