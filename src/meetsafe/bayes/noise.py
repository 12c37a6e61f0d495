"""Where Bayesian layers get their random numbers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_shared: ContextVar[torch.Generator | None] = ContextVar("shared noise", default=None)
_cache: ContextVar[dict[object, Any] | None] = ContextVar("cache across passes", default=None)

Cached = TypeVar("Cached")
# Smaller layers draw every pass afresh, which costs little.
FEWEST_WINDOWED = 4096


@contextmanager
def shared_noise(generator: torch.Generator) -> Iterator[None]:
    """Give all images the same draws from a CPU generator, whatever their batch or device."""
    token = _shared.set(generator)
    try:
        yield
    finally:
        _shared.reset(token)


@contextmanager
def many_passes() -> Iterator[None]:
    """Let passes share cached work. No parameter may change within this context."""
    token = _cache.set({})
    try:
        yield
    finally:
        _cache.reset(token)


def once(key: object, make: Callable[[], Cached]) -> Cached:
    """Call `make`. Within `many_passes`, its result is cached under `key`."""
    if (cache := _cache.get()) is None:
        return make()
    if key not in cache:
        cache[key] = make()
    return cast("Cached", cache[key])


def perturbed(mean: Tensor, deviation: Tensor, owner: object) -> Tensor:
    """Return a draw from N(mean, deviation²).

    Drawing a large layer takes longer than running it on a few images. So within `many_passes`,
    each pass takes a random window, with a random sign, from one draw of twice the size. Every
    pass is still an exact draw, and passes are uncorrelated.
    """
    if _cache.get() is None or (size := mean.numel()) < FEWEST_WINDOWED:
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
