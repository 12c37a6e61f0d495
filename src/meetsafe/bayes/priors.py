"""KL(N(mean, deviation²) ‖ prior) for each weight, under standard priors."""

import math
from collections.abc import Callable

from torch import Tensor

from meetsafe.bayes.noise import normal

# The entropy of a standard normal.
ENTROPY = (1 + math.log(2 * math.pi)) / 2


def gaussian(mean: Tensor, deviation: Tensor) -> Tensor:
    return (deviation.square() + mean.square() - 1) / 2 - deviation.log()


def gumbel(mean: Tensor, deviation: Tensor) -> Tensor:
    return mean + (deviation.square() / 2 - mean).exp() - deviation.log() - ENTROPY


def cauchy(mean: Tensor, deviation: Tensor) -> Tensor:
    """Return an unbiased estimate from one draw, as there is no closed form."""
    weight = mean + deviation * normal(mean.shape, mean)
    return math.log(math.pi) + weight.square().log1p() - deviation.log() - ENTROPY


PRIORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "gaussian": gaussian,
    "cauchy": cauchy,
    "gumbel": gumbel,
}
