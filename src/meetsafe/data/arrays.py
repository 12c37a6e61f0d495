"""Tensors and arrays as pixels."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from meetsafe.data.geometry import check_pixel_count
from meetsafe.ops.devices import working_device

Array = Tensor | NDArray[Any]

CHANNEL_COUNTS = (1, 3, 4)
# Rounding errors can put valid pixels this far outside [0, 1].
RANGE_SLACK = 1e-5


def is_single_image(shape: tuple[int, ...], channels: int | None) -> bool:
    """Whether an array is one image. Three axes with no channel axis are a batch of grey ones."""
    if len(shape) == 3:
        # Three grey images and one colour image look alike, so the model's channels decide.
        return shape[0] in (channels or 3, 1) or shape[2] in CHANNEL_COUNTS
    return len(shape) == 2


def as_batch(array: Array, channels: int | None) -> Array:
    """Return a view of the array as (N, C, H, W). Nothing is copied, so it may be memory-mapped."""
    shape = tuple(array.shape)
    batch = array[None] if is_single_image(shape, channels) else array
    if batch.ndim == 3:
        batch = batch[:, None]
    if batch.ndim == 4 and 0 not in batch.shape[1:]:
        for count in (channels, *CHANNEL_COUNTS):
            if count in (batch.shape[1], batch.shape[3]):
                if batch.shape[1] != count:
                    batch = batch.swapaxes(1, 3).swapaxes(2, 3)
                check_pixel_count(batch.shape[3], batch.shape[2])
                return batch[:, :3] if count == 4 and channels != 4 else batch
        if channels is None and batch.shape[1] < min(batch.shape[2:]):
            return batch
    expected = channels or "C"
    raise ValueError(
        f"expected images shaped (N, {expected}, H, W) or (N, H, W, {expected}), got {shape}"
    )


def as_tensor(array: Array) -> Tensor:
    """Return the array as a uint8 or floating-point tensor."""
    if isinstance(array, np.ndarray) and (array.dtype.kind == "f" or array.dtype == np.uint8):
        # The copy undoes reversed strides, foreign byte order and read-only memory maps.
        return torch.from_numpy(array.astype(np.float32 if array.dtype.kind == "f" else np.uint8))
    if isinstance(array, Tensor) and (array.is_floating_point() or array.dtype == torch.uint8):
        return array.detach().to(working_device(array.device))
    raise ValueError(
        f"pixels must be uint8 (0 to 255) or floats in [0, 1], not {array.dtype}; convert them"
    )


def label_array(labels: Any) -> NDArray[Any]:
    """Return labels as an array with at least one axis. They may hold tensors on any device."""
    if isinstance(labels, list | tuple):
        labels = [each.tolist() if isinstance(each, Tensor) else each for each in labels]
    return np.atleast_1d(labels.tolist() if isinstance(labels, Tensor) else labels)


def range_error(pixels: Tensor) -> str | None:
    """Return what is wrong with these pixel values, or None if they are valid."""
    if pixels.dtype == torch.uint8:
        return None
    low, high = (float(bound) for bound in pixels.aminmax())
    if not np.isfinite([low, high]).all():
        return "it has NaN or infinite pixels"
    if low >= -RANGE_SLACK and high <= 1 + RANGE_SLACK:
        return None
    return (
        f"pixels must lie in [0, 1], but range from {low:.6g} to {high:.6g}. Divide 0..255 values "
        "by 255. Do not normalise images: give the model's mean= and std= (--mean, --std) to fit"
    )
