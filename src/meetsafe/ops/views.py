"""Small transformations that keep a clean image's class but disrupt a perturbation."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

CONTRAST = 1.3
SHRUNK, MULTIPLE = 0.78, 8


def shift(images: Tensor) -> Tensor:
    """Shift the images one pixel down and to the right, repeating the edge."""
    return F.pad(images[..., :-1, :-1], (1, 0, 1, 0), mode="replicate")


def mirror_and_shift(images: Tensor) -> Tensor:
    return shift(images.flip(3))


def mirror_and_shrink(images: Tensor) -> Tensor:
    """Mirror the images and shrink them to about 60% of their pixels, which costs less to run."""
    size = [MULTIPLE * round(SHRUNK * side / MULTIPLE) for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear").flip(3)


def raise_contrast(images: Tensor) -> Tensor:
    """Raise the contrast, which clips faint marks on line art to pure black or white."""
    return (CONTRAST * (images - 0.5) + 0.5).clamp(0, 1)


# The views are ordered from the most disruptive to the least.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror-shrink": mirror_and_shrink,
    "mirror-shift": mirror_and_shift,
    "shift": shift,
}
