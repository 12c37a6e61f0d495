"""How a classifier is run."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import nn


@dataclass(frozen=True)
class Execution:
    """A way of running classifiers. The default runs the user's own module, repeatably.

    Attributes:
        tuned: Run a faster copy of the module, if one can be made that gives the same answers.
        low_precision: Let that copy use bfloat16 on hardware that has it.
        inference_only: Tune the copy for judging. It then gives no gradients.
        taps: The layers whose outputs tuning must leave as they are.
        channels_last: Feed images in the channels-last layout, as a tuned copy always is.
        fresh_draws: Draw new random numbers on every call, as an attacker without the key must.
        generator: Make a single pass, in which Bayesian layers draw from a copy of this.
        copies: The tuned copies made so far. Values derived with `replace` share them.
    """

    tuned: bool = False
    low_precision: bool = False
    inference_only: bool = False
    taps: Collection[str] = ()
    channels_last: bool = False
    fresh_draws: bool = False
    generator: torch.Generator | None = None
    copies: dict[tuple[nn.Module, bool], "TunedCopy | None"] = field(
        default_factory=dict, compare=False, repr=False
    )

    @staticmethod
    def for_search(taps: Collection[str] = (), *, exact: bool = False) -> "Execution":
        """Return the fastest way to get gradients, for results that the exact model will check."""
        return Execution(tuned=not exact, low_precision=True, taps=taps)


@dataclass(frozen=True)
class TunedCopy:
    """A private copy of a module, always in eval mode."""

    module: nn.Module
    bfloat16: bool


EXACT = Execution()
