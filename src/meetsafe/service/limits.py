"""How much the service accepts. `meetsafe serve --help` reads this, so it imports nothing heavy."""

from dataclasses import dataclass

MEBIBYTE = 2**20


@dataclass(frozen=True)
class Limits:
    """The limits of one service.

    Attributes:
        body: The most bytes in a request.
        images: The most images in a request.
        pixels: The most pixels in an image.
        queue: The most requests that may be open at once.
        trials: The most images in an hour that clients may try without their counting as traffic.
    """

    body: int = 32 * MEBIBYTE
    images: int = 64
    pixels: int = 110_000_000
    queue: int = 256
    trials: int = 200

    @property
    def total_pixels(self) -> int:
        """The most pixels in a request."""
        return 4 * self.pixels
