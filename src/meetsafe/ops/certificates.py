"""The statistics of certification by randomised smoothing. See docs/threat-model.md."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Vote:
    """An image passes if at least `required` of `draws` noisy copies of it are accepted."""

    draws: int
    required: int

    def safe_share(self, deviations: float, chance: float) -> float:
        """Return the largest share of accepted noisy copies that still certifies an image.

        If no more than this share of an image's copies is accepted, then any image within
        `deviations` standard deviations of the noise passes with probability at most `chance`.
        """
        from scipy.special import betaincinv, ndtr, ndtri

        nearby = betaincinv(self.required, self.draws - self.required + 1, chance)
        return float(ndtr(ndtri(nearby) - deviations))


def most_hits(samples: int, share: float, risk: float) -> int:
    """Return the most hits in `samples` trials that prove a true rate of at most `share`.

    The proof is wrong with probability at most `risk`. The result is -1 if no count is low enough.
    """
    from scipy.special import bdtr

    return int((bdtr(np.arange(samples), samples, share) <= risk).sum()) - 1
