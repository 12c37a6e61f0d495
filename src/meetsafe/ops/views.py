"""Small changes that a clean image's class survives and a fitted perturbation does not."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional as F

CONTRAST = 1.3
SHRUNK, MULTIPLE = 0.78, 8


def shift(images: Tensor) -> Tensor:
    """One pixel down and right, repeating the edge."""
    return F.pad(images[..., :-1, :-1], (1, 0, 1, 0), mode="replicate")


def mirror_and_shift(images: Tensor) -> Tensor:
    return shift(images.flip(3))


def mirror_and_shrink(images: Tensor) -> Tensor:
    """About 0.6 of the pixels, and so of the cost."""
    size = [MULTIPLE * round(SHRUNK * side / MULTIPLE) for side in images.shape[2:]]
    return F.interpolate(images, size, mode="bilinear").flip(3)


def raise_contrast(images: Tensor) -> Tensor:
    """Nearly black becomes black and nearly white white, which wipes faint marks off line art."""
    return (CONTRAST * (images - 0.5) + 0.5).clamp(0, 1)


# From the most disruptive to the least.
VIEWS: dict[str, Callable[[Tensor], Tensor]] = {
    "mirror-shrink": mirror_and_shrink,
    "mirror-shift": mirror_and_shift,
    "shift": shift,
}
