"""What a guard says about images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from meetsafe.data.labels import Classes

Row = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    """One entry an image. `flagged` is `p_value <= alarm_rate`; a higher score is more suspicious.

    `signals` holds each signal's own values, and `blame` the index of the one behind a flag.
    """

    label: Tensor
    flagged: Tensor
    p_value: Tensor
    score: Tensor
    logits: Tensor
    signals: dict[str, Tensor]
    blame: Tensor

    def __len__(self) -> int:
        return len(self.label)

    def __bool__(self) -> bool:
        raise ValueError("a Verdict is neither true nor false; test `.flagged`")

    @property
    def fired(self) -> list[str | None]:
        """The signal behind each flag, and None for an image that passed."""
        names = list(self.signals)
        pairs = zip(self.blame.tolist(), self.flagged.tolist(), strict=True)
        return [names[index] if flagged else None for index, flagged in pairs]

    def rows(self, classes: Classes) -> Iterator[Row]:
        """Plain values, as `scan` writes them."""
        columns = (self.label, self.flagged, self.p_value, self.score)
        for *values, signal in zip(*(c.tolist() for c in columns), self.fired, strict=True):
            row = dict(zip(("label", "flagged", "p_value", "score"), values, strict=True))
            row["signal"] = signal
            yield row | {"class_name": classes.name(row["label"])} if classes.names else row

    def cloned(self) -> "Verdict":
        return _merged([self], lambda tensors: tensors[0].clone())

    def overruled(self, rows: Tensor, other: "Verdict") -> "Verdict":
        """With the other's entries at these rows."""
        return _merged([self, other], lambda pair: pair[0].index_put((rows,), pair[1]))

    @staticmethod
    def joined(parts: Sequence["Verdict"], device: torch.device | str) -> "Verdict":
        if len(parts) == 1 and parts[0].label.device == torch.device(device):
            return parts[0]
        return _merged(parts, lambda tensors: torch.cat(tensors).to(device))


def _merged(parts: Sequence[Verdict], merge: Callable[[list[Tensor]], Tensor]) -> Verdict:
    signals = {name: merge([p.signals[name] for p in parts]) for name in parts[0].signals}
    names = ("label", "flagged", "p_value", "score", "logits", "blame")
    return Verdict(signals=signals, **{n: merge([getattr(p, n) for p in parts]) for n in names})
