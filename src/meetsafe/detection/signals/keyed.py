"""Random draws that depend only on a secret key and the image."""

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
    """A secret that seeds two weight draws for each pass. An image's hash picks one of the two.

    A separate draw for each image would prevent batching, because a convolution uses the same
    weights for its whole batch.
    """

    secret: bytes

    @classmethod
    def derived(cls, *ingredients: bytes) -> Self:
        digests = b"".join(hashlib.sha256(each).digest() for each in ingredients)
        return cls(hashlib.sha256(digests).digest())

    @classmethod
    def guessed(cls) -> Self:
        """Return a random key, drawn from PyTorch's global generator."""
        return cls(bytes(torch.randint(256, (KEY_BYTES,)).tolist()))

    def generator(self, draw: int) -> torch.Generator:
        seed = self._stream(b"draw" + draw.to_bytes(4, "little"), 8)
        return torch.Generator().manual_seed(int.from_bytes(seed, "little"))

    def picks(self, images: Tensor, passes: int) -> Tensor:
        """Return the index of the draw that each image gets in each pass, shaped (passes, N)."""
        hashes = image_hashes(images.detach()).numpy()
        streams = b"".join(self._stream(b"pick" + each.tobytes(), passes) for each in hashes)
        coins = np.frombuffer(streams, np.uint8).reshape(len(images), passes).T & 1
        return torch.from_numpy(coins + 2 * np.arange(passes)[:, None]).to(images.device)

    def _stream(self, message: bytes, length: int) -> bytes:
        return hashlib.shake_256(self.secret + message).digest(length)
