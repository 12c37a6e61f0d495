"""What `harden` returns, and what it tells the user."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meetsafe.attacks.budget import Budget
from meetsafe.ops.rates import Rate, describe

# A sentinel that lets this share of attacks through at every alarm rate up to 10% is no use.
USELESS, DEFAULT_RATE, HIGHEST_USUAL_RATE = 0.85, 0.05, 0.1
# With this much more evasion on unseen images than on its own, a sentinel has run out of images.
MEMORISED = 0.12


@dataclass(frozen=True)
class Hardened:
    """A finished sentinel. It can be used as a path, as in `fit(..., sentinel=hardened)`.

    Its figures come from a short attack on held-out images. `audit` attacks harder.

    Attributes:
        path: Its checkpoint.
        budget: The attack budget that it was trained for.
        spared: How many images were held out of training. `fit` may use those.
        clean: How often it gives the model's answer on held-out images.
        attacked: How often the attack cannot make it prefer a wrong class.
        network: What was trained, in words.
        commonest: How often the commonest class is the model's answer.
        evasion: For each alarm rate, the share of attacks that would pass a guard with it. Its
            interval includes the doubt about where the guard's threshold will lie.
        baseline: The same for the model alone, if it rejects the images that it is least sure of.
        attacked_in_training: The same as `attacked`, on images that it trained on.
        flaggable: How many of the held-out images a guard could flag. With harmless classes, only
            those with a harmless label count.
    """

    path: Path
    budget: Budget
    spared: int
    clean: Rate
    attacked: Rate
    network: str
    commonest: float
    evasion: dict[float, Rate]
    baseline: dict[float, Rate]
    attacked_in_training: Rate
    flaggable: int

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def is_useful(self) -> bool:
        """Whether it beats always answering the commonest class, and stops some of the attacks."""
        usual = [found for rate, found in self.evasion.items() if rate <= HIGHEST_USUAL_RATE]
        stops = any((found["value"] or 0) < USELESS for found in usual)
        return stops and (self.clean["value"] or 0) > self.commonest

    @property
    def needs(self) -> str:
        """What would help it most: "images" or "time"."""
        gap = (self.attacked_in_training["value"] or 0) - (self.attacked["value"] or 0)
        return "time" if gap <= MEMORISED and self._is_estimated else "images"

    @property
    def _is_estimated(self) -> bool:
        return DEFAULT_RATE in self.evasion and not _is_unknown(self.evasion[DEFAULT_RATE])

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"Trained {self.network}, against attacks of {self.budget}."
        yield (
            f"It gives the model's answer on {describe(self.clean)} of unseen images. Always "
            f"answering the commonest class would give {self.commonest:.0%}."
        )
        if self.evasion:
            yield "Evasion to expect from an attacker who knows the guard, by a short attack:"
        else:
            yield "Too few unseen images were left to estimate evasion."
        for rate, found in self.evasion.items():
            expected, alone = describe(found), self.baseline[rate]["value"]
            if _is_unknown(found):
                expected = f"unknown, as {self.flaggable} images are too few to place a threshold"
            yield f"  at a {rate:.0%} alarm rate, {expected}; with the model alone, {alone:.0%}"
        if not self._is_estimated:
            yield "More images would help most, here and in `fit`, whose threshold rests on them."
        else:
            own, unseen = (each["value"] for each in (self.attacked_in_training, self.attacked))
            yield (
                f"More {self.needs} would help most: it withstands the attack on {own or 0:.0%} of "
                f"its training images, and on {unseen:.0%} of unseen ones."
            )
        if self.is_useful:
            yield f"{self.spared:,} images were kept out of training, so `fit` may use them."
        else:
            yield f"Do not use this sentinel. Train another with more {self.needs}."


def _is_unknown(evasion: Rate) -> bool:
    """Whether the estimate looks good, and yet every attack might pass."""
    return evasion["high"] == 1 and (evasion["value"] or 0) < USELESS
