"""What counts under Gaussian noise prove about nearby images. See docs/threat-model.md."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Vote:
    """An image passes if at least `required` of `draws` noisy copies of it are accepted."""

    draws: int
    required: int

    def safe_share(self, deviations: float, chance: float) -> float:
        """If no more than this share of an image's copies is accepted, then every image within so
        many of the noise's deviations passes with at most this chance."""
        from scipy.special import betaincinv, ndtr, ndtri

        nearby = betaincinv(self.required, self.draws - self.required + 1, chance)
        return float(ndtr(ndtri(nearby) - deviations))


def most_hits(samples: int, share: float, risk: float) -> int:
    """The highest count that shows the true share to be at most this, but for a `risk`; or -1."""
    from scipy.special import bdtr

    return int((bdtr(np.arange(samples), samples, share) <= risk).sum()) - 1
