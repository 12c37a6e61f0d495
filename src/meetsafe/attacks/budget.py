"""How far an attack may move an image, and the 8-bit grid that results lie on."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meetsafe.ops.squeezers import LEVELS, from_levels
from meetsafe.support.choices import NORMS
from meetsafe.support.feedback import warn

# An l-infinity budget within this many grey levels of k/255 is taken to mean k/255.
NEAR_LEVEL = 0.1
# A pixel on the 8-bit grid may be off by this many grey levels through float32 rounding.
GRID_SLACK = 1e-3
BISECTIONS, MAX_STRETCH = 14, 64.0


def per_image(values: Tensor) -> Tensor:
    """Reshape one value for each image so that it broadcasts over (N, C, H, W)."""
    return values.view(-1, 1, 1, 1)


def lengths(changes: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(changes, dim=(1, 2, 3))
    return norms


def unit_length(changes: Tensor) -> Tensor:
    # Dividing by the largest entry first keeps the squares of tiny or huge gradients in range.
    scaled = changes / changes.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return scaled / per_image(lengths(scaled).clamp(min=1e-12))


def _number(eps: float | str) -> float:
    top, slash, bottom = str(eps).partition("/")
    try:
        value = float(top) / float(bottom) if slash else float(eps)
    except (ValueError, TypeError, ZeroDivisionError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"eps must be a number of at least 0, such as 8/255 or 0.5; got {eps!r}")
    return value


@dataclass(frozen=True)
class Budget:
    """How far an attack may move each image from its clean version.

    All images are floats in [0, 1], shaped (N, C, H, W).

    Attributes:
        norm: "linf" or "l2".
        eps: The largest allowed distance, in [0, 1] pixel units. It is infinite if there is no
            limit.
        quantised: Whether only 8-bit images are allowed.
    """

    norm: str
    eps: float = math.inf
    quantised: bool = True

    @classmethod
    def parse(cls, norm: str, eps: float | str | None, *, quantised: bool = True) -> Self:
        """Make a budget from the values that a user gives.

        Args:
            norm: "linf" or "l2".
            eps: The radius, such as 0.5 or "8/255". None means that there is no limit.
            quantised: Whether only 8-bit images are allowed.

        Returns:
            The budget. A quantised l-infinity radius is rounded to whole grey levels.

        Raises:
            ValueError: The norm is unknown, or `eps` is negative, is not a finite number, or is 1
                or more in l-infinity.
        """
        if (norm := str(norm).lower()) not in NORMS:
            raise ValueError(f"norm must be one of {', '.join(NORMS)}, not {norm!r}")
        if eps is None:
            return cls(norm, quantised=quantised)
        value = _number(eps)
        if norm == "linf" and value >= 1:
            raise ValueError(
                f"an l-infinity budget of {value:g} allows any image, since pixels lie in [0, 1]; "
                f"for {value:g} grey levels, write {value:g}/255"
            )
        levels = value * LEVELS
        if norm == "linf" and round(levels) and abs(levels - round(levels)) <= NEAR_LEVEL:
            levels = round(levels)
            value = levels / LEVELS
        budget = cls(norm, value, quantised).on_grid()
        if quantised and levels < 1:
            warn(f"a budget of {eps} is under one grey level, so no 8-bit image can change")
        elif budget.eps != value:
            warn(f"8-bit images round the budget {eps} down to {budget}")
        return budget

    def on_grid(self) -> Self:
        """Return the budget with a quantised l-infinity radius rounded down to a grey level."""
        if self.norm == "linf" and self.quantised and self.bounded:
            return replace(self, eps=math.floor(self.eps * LEVELS + GRID_SLACK) / LEVELS)
        return self

    @property
    def bounded(self) -> bool:
        """Whether the radius is finite."""
        return self.eps < math.inf

    def __str__(self) -> str:
        if not self.bounded:
            return f"least {NORMS[self.norm]}"
        size = f"{self.eps * LEVELS:.4g}/255" if self.norm == "linf" else f"{self.eps:.4g}"
        return f"{NORMS[self.norm]} {size}"

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        """Measure how far images have moved.

        Args:
            images: The changed images.
            clean: Their clean versions.

        Returns:
            Each image's distance in the budget's norm, shaped (N,).
        """
        change = images - clean
        return change.abs().amax((1, 2, 3)) if self.norm == "linf" else lengths(change)

    def holds(self, images: Tensor, clean: Tensor) -> Tensor:
        """Check images against the radius, allowing for float32 rounding.

        Args:
            images: The changed images.
            clean: Their clean versions.

        Returns:
            Whether each image is within the radius, shaped (N,).
        """
        return self.distance(images, clean) <= self.eps * (1 + 1e-6) + GRID_SLACK / LEVELS

    def steepest(self, gradient: Tensor) -> Tensor:
        """Turn a gradient into the direction of steepest ascent in the budget's norm.

        Args:
            gradient: A gradient for each image.

        Returns:
            Its sign for l-infinity, or the gradient scaled to length 1 for l2.
        """
        return gradient.sign() if self.norm == "linf" else unit_length(gradient)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Project images into the budget and clip them to [0, 1], without rounding to 8 bits.

        Args:
            images: The changed images.
            clean: Their clean versions.

        Returns:
            The projected images, as a new tensor.
        """
        change = images - clean
        if self.norm == "linf":
            change.clamp_(-self.eps, self.eps)
        else:
            change *= per_image((self.eps / lengths(change).clamp(min=1e-12)).clamp(max=1))
        return change.add_(clean).clamp_(0, 1)

    def box(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """Find the range of each pixel. For l2, it is all of [0, 1].

        Args:
            clean: The clean images.

        Returns:
            The lowest and the highest values, each shaped like `clean`.
        """
        reach = self.eps if self.norm == "linf" else 1.0
        return (clean - reach).clamp_(min=0), (clean + reach).clamp_(max=1)

    def random_point(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """Draw a uniform random point within a bounded budget, and clip it to [0, 1].

        Args:
            clean: The clean images.
            generator: A CPU generator, so that every device gets the same draw.

        Returns:
            A point for each image. It is not rounded to 8 bits.
        """
        if self.norm == "linf":
            change = 2 * torch.rand(clean.shape, generator=generator) - 1
        else:
            radius = torch.rand(len(clean), generator=generator) ** (1 / clean[0].numel())
            change = unit_length(torch.randn(clean.shape, generator=generator)) * per_image(radius)
        return (clean + self.eps * change.to(clean.device)).clamp_(0, 1)

    def rounded(self, images: Tensor) -> Tensor:
        """Round images to 8 bits if the budget is quantised.

        Args:
            images: The images to round.

        Returns:
            The rounded images, which may lie outside the radius.
        """
        return from_levels((images * LEVELS).round_()) if self.quantised else images

    def admit(self, images: Tensor, clean: Tensor) -> Tensor:
        """Make images valid: finite, in [0, 1], within the radius, and 8-bit if quantised.

        Args:
            images: The candidates.
            clean: Their clean versions.

        Returns:
            A nearby valid image for each candidate, or the clean image where there is none.
        """
        images = torch.where(images.isfinite(), images, clean)
        images = images.clamp(0, 1)
        images = torch.where(
            per_image(self.holds(images, clean)), images, self.project(images, clean)
        )
        if self.quantised and self.norm == "linf":
            low = from_levels(((clean - self.eps) * LEVELS - GRID_SLACK).ceil().clamp(min=0))
            high = from_levels(((clean + self.eps) * LEVELS + GRID_SLACK).floor())
            images = self.rounded(images).clamp(low, high)
        elif self.quantised:
            nearest = self.rounded(images)
            over = ~self.holds(nearest, clean)
            nearest[over] = self._scaled_to_fit(images[over], clean[over], 1.0)
            images = nearest
        return torch.where(per_image(self.holds(images, clean)), images, clean)

    def filled(self, images: Tensor, clean: Tensor) -> Tensor:
        """Do as `admit` does, but first scale a quantised l2 change to use the whole budget.

        Rounding would otherwise erase much of a change that is spread thinly over many pixels.

        Args:
            images: The candidates.
            clean: Their clean versions.

        Returns:
            A valid image for each candidate.
        """
        if self.quantised and self.norm == "l2":
            images = self._scaled_to_fit(images, clean, MAX_STRETCH)
        return self.admit(images, clean)

    def _scaled_to_fit(self, images: Tensor, clean: Tensor, most: float) -> Tensor:
        """Scale each change by the largest factor, up to `most`, that fits after rounding."""
        change = images - clean
        # A slight, fixed unevenness breaks ties, or equal entries would all round up at once.
        places = torch.arange(change.shape[1:].numel(), device=change.device)
        change *= 1 + 0.01 * (places * 0.618034).frac().view(change.shape[1:])
        low, high = change.new_zeros(len(change)), change.new_full((len(change),), most)

        def at(scale: Tensor) -> Tensor:
            return self.rounded(torch.addcmul(clean, change, per_image(scale)).clamp_(0, 1))

        for _ in range(BISECTIONS + int(math.log2(most))):
            middle = (low + high) / 2
            fits = lengths(at(middle) - clean) <= self.eps
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        return at(low)
