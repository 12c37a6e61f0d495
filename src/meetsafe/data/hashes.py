"""Hashes that recognise an image by its 8-bit pixels, whatever file or array it came in."""

import hashlib

import numpy as np
import torch
from torch import Tensor

from meetsafe.ops.squeezers import to_bytes


def image_hashes(pixels: Tensor) -> Tensor:
    """Return the first 64 bits of each image's SHA-256, as int64."""
    images = to_bytes(pixels).cpu().contiguous().numpy()
    digests = bytearray().join(hashlib.sha256(image).digest()[:8] for image in images)
    return torch.from_numpy(np.frombuffer(digests, "<i8"))
