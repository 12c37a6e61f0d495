"""The settings of a `train` job."""

import math
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from meetsafe.bayes.layers import check_choices
from meetsafe.models.architectures import BODIES
from meetsafe.support.choices import OPTIMISERS, REGIMES, SPACES
from meetsafe.support.registry import check_choice

# Ávila et al. (2025) use Adam, and state no schedule.
BAYESIAN: dict[str, Any] = {
    "epochs": 30,
    "batch_size": 64,
    "optimiser": "adamw",
    "learning_rate": 1e-3,
    "weight_decay": 0.0,
}
FINE_TUNING = BAYESIAN | {"epochs": 2, "learning_rate": 1e-4, "warmup": 0.1}


def radius_in_pixels(radius: float, space: str, std: Tensor) -> float:
    """Convert an l2 radius to pixel units. The paper gives no units; see docs/methods.md."""
    normalised = space == "normalised" or (space == "auto" and len(std) > 1)
    return radius * float(std.mean()) if normalised else radius


@dataclass(frozen=True)
class Recipe:
    """The defaults are the settings of Stenhuis et al. (2025).

    `regime` is cross-entropy ("plain"), adversarial learning with FGSM at an l2 `radius` ("al"), or
    reverse cross-entropy ("rce"). `warmup` is the share of the steps over which the rate rises.
    `bayesian` is "last", "all" or names with commas; their deviations learn `deviation_speed` times
    as fast as the weights. `crop` shifts each image at random by up to 4 pixels.
    """

    architecture: str = "resnet50"
    width: float = 1.0
    regime: str = "plain"
    epochs: int = 150
    batch_size: int = 256
    optimiser: str = "sgd"
    learning_rate: float = 0.01
    warmup: float = 0.0
    weight_decay: float = 1e-4
    flip: bool = True
    crop: bool = True
    bayesian: str = ""
    posterior: str = "mean-field"
    prior: str = "gaussian"
    deviation_speed: float = 1.0
    radius: float = 5.0
    space: str = "auto"
    mixed_precision: bool = True
    seed: int = 0

    @classmethod
    def usual(cls, *, fine_tuning: bool, **settings: Any) -> Self:
        """A recipe whose defaults suit fine-tuning, Bayesian layers or else plain training."""
        suited = FINE_TUNING if fine_tuning else BAYESIAN if settings.get("bayesian") else {}
        return cls(**suited | settings)

    def __post_init__(self) -> None:
        check_choices(self.posterior, self.prior, None)
        named = {
            "architecture": BODIES,
            "regime": REGIMES,
            "space": SPACES,
            "optimiser": OPTIMISERS,
        }
        for name, choices in named.items():
            check_choice(name, getattr(self, name), choices)
        for name in ("width", "epochs", "batch_size", "learning_rate", "radius", "deviation_speed"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")

    def rate_at(self, progress: float) -> float:
        """Return the learning rate at `progress` from 0 to 1: a linear warm-up times a cosine."""
        rising = min(1.0, progress / self.warmup) if self.warmup else 1.0
        return self.learning_rate * rising * (1 + math.cos(math.pi * progress)) / 2
