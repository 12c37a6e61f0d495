"""Where tensors are kept, and constants that are sent there only once."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import torch
from torch import Tensor

CPU = torch.device("cpu")


def working_device(device: torch.device) -> torch.device:
    """Return where to keep images and statistics for a network that is on this device.

    Apple's MPS has no float64 and lacks several operators, so only networks run on it.
    """
    return CPU if device.type == "mps" else device


def cached_constant(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turn `make(*args)` into `get(like, *args)`, whose result has `like`'s device and type.

    Results are kept, because every upload makes a GPU wait. They must not be changed in place.
    """

    @lru_cache(256)
    @torch.inference_mode(False)
    def placed(device: torch.device, dtype: torch.dtype, *args: Hashable) -> Tensor:
        return make(*args).to(dtype).to(device)

    def get(like: Tensor, *args: Hashable) -> Tensor:
        # An export works on tensors that have no data, and those must not be kept.
        place = placed.__wrapped__ if torch.compiler.is_exporting() else placed
        return place(like.device, like.dtype, *args)

    return get


# `constant(like, numbers)` is a cached `like.new_tensor(numbers)`, for a tuple of numbers.
constant = cached_constant(partial(torch.tensor, dtype=torch.float64))
