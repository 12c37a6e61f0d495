"""The keyword options of the public functions, with their types."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from meetsafe.models.classifier import InputOptions
from meetsafe.models.names import ModelLike
from meetsafe.support.registry import Registry
from meetsafe.support.storage import PathLike


class SentinelOptions(TypedDict, total=False):
    """How to load and feed a sentinel. Each means what it does for the model without the prefix."""

    sentinel_weights: PathLike | None
    sentinel_device: str | torch.device | None
    sentinel_mean: float | Sequence[float] | None
    sentinel_std: float | Sequence[float] | None
    sentinel_size: int | tuple[int, int] | None
    sentinel_batch_size: int | None


class DetectorOptions(TypedDict, total=False):
    """The options of the built-in detectors. Each detector documents those that it takes."""

    bags: int
    bayesian: str | Sequence[str]
    bits: int
    components: int
    distance: str
    head: str
    key: str
    layer: str | int | Sequence[str | int]
    literal: bool
    margin: bool
    neighbours: int
    passes: int
    pool: int
    pooled: bool
    posterior: str
    reduce: str
    references: int
    spread: float
    units: int
    view: str
    without: str


class FitOptions(InputOptions, SentinelOptions, DetectorOptions):
    """All further options of `meetsafe.fit`."""


class AttackOptions(InputOptions, total=False):
    """All further options of `meetsafe.attack`. Each attack documents those that it takes."""

    area: float
    batch: int
    blur: float
    candidates: int
    confidence: float
    degrees: float
    faintness: float
    gamma: float
    gradients: bool
    greyness: float
    grid: int
    kappa: float
    mirror: bool
    mix: float
    momentum: float
    on_margin: bool
    overshoot: float
    pixels: int
    queries: int
    random_start: bool
    rounds: int
    sample: int
    scale: float
    severity: float
    shift: float
    shrink: float
    smoothness: float
    source: ModelLike
    step_size: float
    steps: int
    targets: int
    tries: int
    weight: float


def sorted_options(
    options: Mapping[str, Any], registry: Registry[Any], name: str, *groups: Collection[str]
) -> list[dict[str, Any]]:
    """Sort options into one dictionary for each group, and a last one for the registry's entry.

    Raises:
        ValueError: An option belongs to none of them. The message suggests the nearest name.
    """
    own, general = registry.options(name), [option for group in groups for option in group]
    for option in options.keys() - own - set(general):
        if close := difflib.get_close_matches(option, [*general, *own], 1, cutoff=0.7):
            raise ValueError(f"unknown option {option!r}; did you mean {close[0]!r}?")
        raise ValueError(
            f"there is no option {option!r}; the {registry.what} {name!r} takes "
            f"{', '.join(own) or 'none'}, and the others are {', '.join(general)}"
        )
    last = {key: value for key, value in options.items() if key not in general}
    return [*({key: options[key] for key in group if key in options} for group in groups), last]


def checked_seed(seed: int) -> int:
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be a whole number of at least 0, not {seed!r}")
    return int(seed)
