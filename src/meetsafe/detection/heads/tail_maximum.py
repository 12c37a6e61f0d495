"""The largest of several signals, each measured against its own clean tail."""

from collections.abc import Sequence

import torch
from torch import Tensor

from meetsafe.detection.heads.base import Head, Samples
from meetsafe.ops.devices import constant

TAIL = (0.8, 0.98)
# A noise-tolerant column rises up to the scaled value COUNTED. It then stays flat until it passes
# the NOISY_SHARE quantile of noisy images.
COUNTED, NOISY_SHARE = 0.2, 0.95


def tail_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's 80th percentile, and the distance from there to its 98th."""
    zero, one = values.quantile(values.new_tensor(TAIL), dim=0)
    # If the two percentiles are equal, the column's whole range is used as its scale.
    span = values.amax(0) - values.amin(0)
    return zero, torch.where(one > zero, one - zero, torch.where(span > 0, span, 1.0))


class TailMaximum(Head):
    """Scales each signal to 0 at its clean 80th percentile, and to 1 at its 98th.

    Unlike a density, the maximum knows that only high values are suspicious.

    Args:
        sums: Groups of signal names whose scaled values are added up and scaled again. Two signs
            that are each too faint for an alarm can then raise one together.
        noise_tolerant: Names of signals that must not fire on the faint noise of a camera. Each
            is held flat from a little way into its clean tail up to the level of such noise.
    """

    kind = "tail-maximum"
    settings = ("sums", "noise_tolerant")
    fitted = ("zero", "unit", "flat_width", "members", "sum_zero", "sum_unit")
    refit_images = 50
    overfits = False
    zero: Tensor
    unit: Tensor
    flat_width: Tensor
    members: Tensor
    sum_zero: Tensor
    sum_unit: Tensor

    def __init__(
        self, sums: Sequence[Sequence[str]] = (), noise_tolerant: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.sums, self.noise_tolerant = [list(each) for each in sums], list(noise_tolerant)

    def fit(self, samples: Samples) -> None:
        clean, names = samples.clean, samples.names
        self.zero, self.unit = tail_scale(clean)
        self.flat_width = torch.zeros_like(self.zero)
        if set(self.noise_tolerant) & set(names):
            reached = ((samples.noisy() - self.zero) / self.unit).quantile(NOISY_SHARE, dim=0)
            tolerant = clean.new_tensor([name in self.noise_tolerant for name in names])
            self.flat_width = (reached - COUNTED).relu() * tolerant
        if self.sums:
            groups = self.alarm_groups(names)
            self.members = clean.new_tensor([[name in g for name in names] for g in groups])
            zero, unit = tail_scale(self._scaled(clean) @ self.members.T)
            # A single column has its scale already, and a second one would undo its flat part.
            is_sum = self.members.sum(1) > 1
            self.sum_zero, self.sum_unit = zero.where(is_sum, 0.0), unit.where(is_sum, 1.0)

    def forward(self, values: Tensor) -> Tensor:
        scaled = self._scaled(values)
        return (scaled @ self.members.T - self.sum_zero) / self.sum_unit if self.sums else scaled

    def most_unusual(self, values: Tensor, alarm: Tensor) -> Tensor:
        if not self.sums:
            return alarm
        return self._scaled(values).where(self.members[alarm] > 0, -torch.inf).argmax(1)

    def alarm_groups(self, names: Sequence[str]) -> list[list[str]]:
        if not self.sums:
            return [[name] for name in names]
        sums = [group for group in self.sums if set(group) <= set(names)]
        summed = {name for group in sums for name in group}
        return [[name] for name in dict.fromkeys(names) if name not in summed] + sums

    def _scaled(self, values: Tensor) -> Tensor:
        columns = (values - self.zero) / self.unit
        if not self.noise_tolerant:
            return columns
        # The flat part must be exactly constant. ONNX would round a plain number to float32.
        counted = constant(columns, (COUNTED,))
        return columns.minimum(counted) + (columns - counted - self.flat_width).relu()
