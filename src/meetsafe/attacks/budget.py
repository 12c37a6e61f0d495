"""How far an attack may move an image, and the 8-bit grid that results lie on."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from meetsafe.ops.squeezers import LEVELS, from_levels
from meetsafe.support.choices import NORMS
from meetsafe.support.feedback import warn

# In grey levels: an l-infinity budget this near k/255 means k/255.
NEAR_LEVEL = 0.1
# In grey levels: room for float32's error in a pixel that is on the grid.
GRID_SLACK = 1e-3
BISECTIONS, MAX_STRETCH = 14, 64.0


def per_image(values: Tensor) -> Tensor:
    """One value an image, shaped to broadcast over (N, C, H, W)."""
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
    """A ball of radius `eps` in [0, 1] pixel units. With `quantised`, only its 8-bit images."""

    norm: str
    eps: float = math.inf
    quantised: bool = True

    @classmethod
    def parse(cls, norm: str, eps: float | str | None, *, quantised: bool = True) -> Self:
        """A budget as users write it. With no `eps`, it is unbounded."""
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
        if self.norm == "linf" and self.quantised and self.bounded:
            return replace(self, eps=math.floor(self.eps * LEVELS + GRID_SLACK) / LEVELS)
        return self

    @property
    def bounded(self) -> bool:
        return self.eps < math.inf

    def __str__(self) -> str:
        if not self.bounded:
            return f"least {NORMS[self.norm]}"
        size = f"{self.eps * LEVELS:.4g}/255" if self.norm == "linf" else f"{self.eps:.4g}"
        return f"{NORMS[self.norm]} {size}"

    def distance(self, images: Tensor, clean: Tensor) -> Tensor:
        change = images - clean
        return change.abs().amax((1, 2, 3)) if self.norm == "linf" else lengths(change)

    def holds(self, images: Tensor, clean: Tensor) -> Tensor:
        return self.distance(images, clean) <= self.eps * (1 + 1e-6) + GRID_SLACK / LEVELS

    def steepest(self, gradient: Tensor) -> Tensor:
        """The step of unit norm that gains most."""
        return gradient.sign() if self.norm == "linf" else unit_length(gradient)

    def project(self, images: Tensor, clean: Tensor) -> Tensor:
        """Into the ball and the pixel range."""
        change = images - clean
        if self.norm == "linf":
            change.clamp_(-self.eps, self.eps)
        else:
            change *= per_image((self.eps / lengths(change).clamp(min=1e-12)).clamp(max=1))
        return change.add_(clean).clamp_(0, 1)

    def box(self, clean: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most that each pixel may be. An l2 ball has room for any one pixel."""
        reach = self.eps if self.norm == "linf" else 1.0
        return (clean - reach).clamp_(min=0), (clean + reach).clamp_(max=1)

    def random_point(self, clean: Tensor, generator: torch.Generator) -> Tensor:
        """A uniform draw from the ball. It is made on the CPU, so any device gets the same."""
        if self.norm == "linf":
            change = 2 * torch.rand(clean.shape, generator=generator) - 1
        else:
            radius = torch.rand(len(clean), generator=generator) ** (1 / clean[0].numel())
            change = unit_length(torch.randn(clean.shape, generator=generator)) * per_image(radius)
        return (clean + self.eps * change.to(clean.device)).clamp_(0, 1)

    def rounded(self, images: Tensor) -> Tensor:
        """The nearest 8-bit images, if the budget asks for those; they may leave the ball."""
        return from_levels((images * LEVELS).round_()) if self.quantised else images

    def admit(self, images: Tensor, clean: Tensor) -> Tensor:
        """The nearest images that the budget allows, or the clean ones where there are none."""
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
        """Like `admit`, but an l2 change is scaled to win back what rounding would take from it."""
        if self.quantised and self.norm == "l2":
            images = self._scaled_to_fit(images, clean, MAX_STRETCH)
        return self.admit(images, clean)

    def _scaled_to_fit(self, images: Tensor, clean: Tensor, most: float) -> Tensor:
        """The longest multiple of each change, up to `most`, that fits once rounded."""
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
