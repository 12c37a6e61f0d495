"""Draws that follow from a secret key and the image, and from nothing else."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from meetsafe.data.hashes import image_hashes

KEY_BYTES = 32


@dataclass(frozen=True)
class Key:
    """Seeds two draws for each pass. An image's 8-bit pixels decide which of the two it meets.

    Draws of its very own would rule out batches, since a convolution draws weights for them all.
    """

    secret: bytes

    @classmethod
    def derived(cls, *ingredients: bytes) -> Self:
        digests = b"".join(hashlib.sha256(each).digest() for each in ingredients)
        return cls(hashlib.sha256(digests).digest())

    @classmethod
    def guessed(cls) -> Self:
        """A new one from PyTorch's random state."""
        return cls(bytes(torch.randint(256, (KEY_BYTES,)).tolist()))

    def generator(self, draw: int) -> torch.Generator:
        seed = self._stream(b"draw" + draw.to_bytes(4, "little"), 8)
        return torch.Generator().manual_seed(int.from_bytes(seed, "little"))

    def picks(self, images: Tensor, passes: int) -> Tensor:
        """The draw that each image meets in each pass, shaped (passes, N)."""
        hashes = image_hashes(images.detach()).numpy()
        streams = b"".join(self._stream(b"pick" + each.tobytes(), passes) for each in hashes)
        coins = np.frombuffer(streams, np.uint8).reshape(len(images), passes).T & 1
        return torch.from_numpy(coins + 2 * np.arange(passes)[:, None]).to(images.device)

    def _stream(self, message: bytes, length: int) -> bytes:
        return hashlib.shake_256(self.secret + message).digest(length)
