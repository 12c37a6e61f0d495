"""Where Bayesian layers get their random numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_shared: ContextVar[torch.Generator | None] = ContextVar("shared noise", default=None)


@contextmanager
def shared_noise(generator: torch.Generator) -> Iterator[None]:
    """Give all images the same draws from a CPU generator, so that no batch or device matters."""
    token = _shared.set(generator)
    try:
        yield
    finally:
        _shared.reset(token)


def normal(shape: Sequence[int], like: Tensor, image_axis: int | None = None) -> Tensor:
    """Standard normal draws that broadcast to `shape`."""
    if (generator := _shared.get()) is None:
        return torch.randn(shape, dtype=like.dtype, device=like.device)
    shape = [1 if axis == image_axis else length for axis, length in enumerate(shape)]
    return torch.randn(shape, generator=generator, device="cpu").to(like)
