"""Images of more than 8 bits a sample, and deciding which sample value is white.

A 16-bit file does not say whether its samples use 8, 12 or all 16 bits. The clean images settle
that. An image that another program could well read as a different picture is an error.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.ops.squeezers import LEVELS, from_levels

DEPTHS = (8, 10, 12, 14, 16)
# The depth of clean images that are floats between the 8-bit levels.
FLOAT_DEPTH = 32
TOP = 65535
# An image could be 8-bit data if its share of samples from 1 to 255 is this many times what an even
# spread over the whole range would give.
LOW_EXCESS = 5
# An image could be 12-bit or 14-bit data if more than this share of its samples fits that depth.
SHALLOWER = {12: 0.5, 14: 0.99}


@dataclass(frozen=True)
class DeepImage:
    """Integer samples from 0 to 65535, shaped (C, H, W), as Pillow holds them.

    `white` is the largest possible sample if the file declares fewer than 16 bits. `inverted`
    means that the file shows zero as white.
    """

    samples: NDArray[np.uint16]
    white: int | None = None
    inverted: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @property
    def is_scaled_8_bit(self) -> bool:
        """Whether this is an 8-bit image that was scaled to 16 bits, by 257 or by 256."""
        return self.white is None and any(not (self.samples % step).any() for step in (257, 256))

    @property
    def bits(self) -> int:
        """The least of the usual depths that holds every sample."""
        return next(depth for depth in DEPTHS if int(self.samples.max()) < 2**depth)

    def low_share(self, window: Any = ...) -> float:
        """Return the share of samples from 1 to 255, the range that Pillow's `convert` keeps.

        Unlike the maximum, this share is not thrown off by a small bright patch.
        """
        return _share_up_to(self.samples[window], LEVELS)

    def pixels(self, depth: int | None, dark: bool, window: Any) -> Tensor:
        """Return the image as uint8 or as floats in [0, 1].

        Args:
            depth: The clean images' depth, as in `Geometry`.
            dark: Whether clean images have many samples below 256 too.
            window: The index of the part that the model will see.

        Raises:
            ValueError: If the samples could be read in two ways.
        """
        white, seen = self.white or white_at(depth), self.samples[window]
        if self.is_scaled_8_bit and (white == TOP or _share_up_to(seen, white) < 0.5):
            return self._as_displayed(_high_bytes(self.samples), LEVELS)
        if (highest := int(self.samples.max())) > white:
            raise ValueError(
                f"its samples reach {highest}, but the clean images use {depth} bits (0 to "
                f"{white}); scale it to that range, or fit the guard with another depth= (--depth)"
            )
        if not dark and self.low_share(window) > low_limit(white):
            raise _ambiguous(8, white)
        if depth not in DEPTHS and self.white is None:
            for bits, share in SHALLOWER.items():
                if _share_up_to(seen, 2**bits - 1) > share:
                    raise _ambiguous(bits, white)
            if depth is None and len(self.samples) == 3:
                # Beside 8-bit clean images, 48-bit colour is reduced as Pillow reduces it.
                return _high_bytes(self.samples)
        return self._as_displayed(
            from_levels(torch.from_numpy(self.samples.astype("f4")), white), 1
        )

    def _as_displayed(self, pixels: Tensor, white: int) -> Tensor:
        return white - pixels if self.inverted else pixels


def white_at(depth: int | None) -> int:
    return (1 << min(depth or 16, 16)) - 1


def low_limit(white: int) -> float:
    """Return the `low_share` above which an image could be 8-bit data: 2% at 16 bits, 31% at 12."""
    return LOW_EXCESS * LEVELS / white


def is_between_levels(pixels: Tensor) -> bool:
    """Whether these pixels hold more than 8 bits can, beyond rounding error."""
    if not pixels.is_floating_point():
        return False
    levels = pixels.float() * LEVELS
    return bool((levels - levels.round()).abs().max() > 1e-3)


def _high_bytes(samples: NDArray[np.uint16]) -> Tensor:
    return torch.from_numpy((samples >> 8).astype(np.uint8))


def _share_up_to(samples: NDArray[np.uint16], top: int) -> float:
    """Return the share of non-zero samples that are at most `top`. Zero is black at any depth."""
    non_zero = int(np.count_nonzero(samples))
    return (non_zero - int(np.count_nonzero(samples > top))) / max(non_zero, 1)


def _ambiguous(bits: int, white: int) -> ValueError:
    return ValueError(
        f"its depth is ambiguous: much of it could be {bits}-bit data, or the dark end of the "
        f"range 0 to {white}; save it with 8 bits a sample, or fit the guard on images like it"
    )
