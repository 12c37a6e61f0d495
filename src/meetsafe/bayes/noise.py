"""Where Bayesian layers get their random numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_shared: ContextVar[torch.Generator | None] = ContextVar("shared noise", default=None)
_kept: ContextVar[dict[object, Any] | None] = ContextVar("kept between passes", default=None)

Kept = TypeVar("Kept")
# Smaller layers draw every pass afresh, which costs little.
FEWEST_WINDOWED = 4096


@contextmanager
def shared_noise(generator: torch.Generator) -> Iterator[None]:
    """Give all images the same draws from a CPU generator, so that no batch or device matters."""
    token = _shared.set(generator)
    try:
        yield
    finally:
        _shared.reset(token)


@contextmanager
def many_passes() -> Iterator[None]:
    """Promise that no parameter changes, so that passes can share work."""
    token = _kept.set({})
    try:
        yield
    finally:
        _kept.reset(token)


def once(key: object, make: Callable[[], Kept]) -> Kept:
    """What `make` gives, made only once within `many_passes`."""
    if (kept := _kept.get()) is None:
        return make()
    if key not in kept:
        kept[key] = make()
    return cast("Kept", kept[key])


def perturbed(mean: Tensor, deviation: Tensor, owner: object) -> Tensor:
    """A draw from N(mean, deviation²).

    Drawing a large layer takes longer than running it on a few images. So `many_passes` cut their
    noise from one draw of twice its size, each at a random place and with a random sign. Every
    pass is still an exact draw, and passes are uncorrelated.
    """
    if _kept.get() is None or (size := mean.numel()) < FEWEST_WINDOWED:
        return torch.addcmul(mean, deviation, normal(mean.shape, mean))
    long = once((owner, "noise"), lambda: normal((2 * size,), mean))
    start, flipped = divmod(int(torch.randint(2 * size, (), generator=_shared.get())), 2)
    window = long[start : start + size].view(mean.shape)
    return torch.addcmul(mean, deviation, window, value=1 - 2 * flipped)


def normal(shape: Sequence[int], like: Tensor, image_axis: int | None = None) -> Tensor:
    """Standard normal draws that broadcast to `shape`."""
    if (generator := _shared.get()) is None:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    shape = [1 if axis == image_axis else length for axis, length in enumerate(shape)]
    return torch.randn(shape, generator=generator, device="cpu").to(like)
