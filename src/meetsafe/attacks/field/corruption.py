"""Plain edits that anyone can make in a photo editor."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from meetsafe.attacks.field.common import OwnBudget, check_at_most, strongest_of
from meetsafe.attacks.task import Task
from meetsafe.data.geometry import to_float, to_pixels
from meetsafe.ops.resampling import resampled
from meetsafe.ops.warps import blurred

# Each edit at severity 1. The blur, the border and the caption are shares of the image's side.
BLUR, NOISE, CONTRAST_LOST, BORDER, CAPTION = 0.02, 0.2, 1.0, 0.25, 0.4


@dataclass(frozen=True)
class Corruption(OwnBudget):
    """The worst of blur, noise, grey, low contrast, a white border and a caption.

        x = argmax over these edits E of margin(E(x))

    References:
        Real attackers mostly use such edits: Apruzzese et al. 2023, https://arxiv.org/abs/2212.14315

    Args:
        severity: From 0 to 1. At 0.5, the blur's deviation is 1% of the side, the noise's is 0.1,
            the contrast is halved, the border is 12.5% of the side and the caption covers 20%.
    """

    needs_gradients = False

    severity: float = 0.5

    def __post_init__(self) -> None:
        check_at_most(1, severity=self.severity)

    def describe(self) -> str:
        return f"blur, noise, grey, contrast, a border or a caption, at severity {self.severity:g}"

    def search(self, task: Task) -> Tensor:
        return strongest_of(task, self._edits(task.clean, task.generator))

    def _edits(self, clean: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
        (channels, height, width), severity = clean.shape[1:], self.severity
        noise = torch.randn(clean.shape, generator=generator).to(clean.device)
        yield blurred(clean, severity * BLUR * min(height, width))
        yield clean + severity * NOISE * noise
        if channels == 3:
            yield resampled(clean, (1, height, width)).expand_as(clean)
        yield clean.lerp(clean.mean((1, 2, 3), keepdim=True), severity * CONTRAST_LOST)
        top, left = (int(severity * BORDER * side) for side in (height, width))
        shrunk = resampled(clean, (channels, height - 2 * top, width - 2 * left))
        yield F.pad(shrunk, (left, left, top, top), value=1.0)
        if rows := int(severity * CAPTION * height):
            caption = resampled(_caption().to(clean.device), (channels, rows, width))
            yield torch.cat([clean[..., :-rows, :], caption.expand(len(clean), -1, -1, -1)], 2)


def _caption() -> Tensor:
    """White words on a black bar, shaped (1, 1, H, W)."""
    bar = Image.new("L", (100, 20))
    ImageDraw.Draw(bar).text((6, 4), "SHARE THIS NOW", fill=255)
    return to_float(to_pixels(bar))[None]
