"""Distributions over a layer's weights. The layer itself keeps their means."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.bayes.flows import Flow
from meetsafe.bayes.noise import normal, once, perturbed
from meetsafe.bayes.priors import PRIORS, gaussian

SCALE_HIDDEN, AUXILIARY_HIDDEN = 50, 100
INITIAL_SCALE_VARIANCE = 0.1
SMALLEST_DEVIATION = 1e-6


def _inverse_softplus(deviation: Tensor) -> nn.Parameter:
    return nn.Parameter(deviation.clamp(min=SMALLEST_DEVIATION).expm1().log())


def _log_normal(points: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    standard = (points - mean) / deviation
    return (-standard.square() / 2 - deviation.log() - math.log(2 * math.pi) / 2).sum(-1)


class MeanField(nn.Module):
    """Independent Gaussian weights, each with the deviation softplus(rho), up to `cap`.

    With a `spread`, deviations start at that share of their unit's root-mean-square weight.
    Without, they start where the paper's do.
    """

    name = "mean-field"
    cap, initial_deviation = 0.2, math.exp(-9)

    def __init__(self, weight: Tensor, has_bias: bool, prior: str, spread: float | None) -> None:
        super().__init__()
        self.prior, others = prior, tuple(range(1, weight.ndim))
        typical = weight.detach().float().square().mean(others, keepdim=True).sqrt()
        initial = torch.full_like(typical, self.initial_deviation)
        initial = initial if spread is None else (spread * typical).clamp(max=self.cap)
        self.weight_rho = _inverse_softplus(initial.expand(weight.shape).contiguous())
        self.bias_rho = _inverse_softplus(initial.flatten()) if has_bias else None

    def deviations(self) -> tuple[Tensor, Tensor | None]:
        """Return the standard deviations of the weights, and of the biases."""
        return once(self, self._deviations)

    def _deviations(self) -> tuple[Tensor, Tensor | None]:
        bias = None if self.bias_rho is None else F.softplus(self.bias_rho).clamp(max=self.cap)
        return F.softplus(self.weight_rho).clamp(max=self.cap), bias

    def means(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the means of the weights and biases for one draw."""
        return weight, bias

    def draw(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        (weight, bias), (deviation, bias_deviation) = self.means(weight, bias), self.deviations()
        if bias is not None and bias_deviation is not None:
            bias = torch.addcmul(bias, bias_deviation, normal(bias.shape, bias))
        return perturbed(weight, deviation, self), bias

    def kl(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """KL(posterior ‖ prior), summed over the layer. Biases have the Gaussian prior."""
        deviation, bias_deviation = self.deviations()
        total = PRIORS[self.prior](weight.float(), deviation.float()).sum()
        if bias is not None and bias_deviation is not None:
            total = total + gaussian(bias.float(), bias_deviation.float()).sum()
        return total


class MultiplicativeFlow(MeanField):
    """Gaussian weights whose means are scaled by z, which a normalising flow draws.

    A dense layer has one z for each input, and a convolution one for each filter.
    """

    name = "mnf"
    cap, initial_deviation = 1.0, math.exp(-4.5)

    def __init__(self, weight: Tensor, has_bias: bool, prior: str, spread: float | None) -> None:
        super().__init__(weight, has_bias, prior, spread)
        self.axis = 1 if weight.ndim == 2 else 0
        length = weight.shape[self.axis]
        initial = INITIAL_SCALE_VARIANCE**0.5 if spread is None else spread
        self.scale_mean = nn.Parameter(torch.ones(length))
        self.scale_rho = _inverse_softplus(torch.full((length,), initial))
        self.flow, self.auxiliary_flow = Flow(length, SCALE_HIDDEN), Flow(length, AUXILIARY_HIDDEN)
        self.summary, self.to_centre, self.to_width = (
            nn.Parameter(torch.randn(length) / length**0.5) for _ in range(3)
        )

    def scales(self, *shape: int) -> Tensor:
        """Draws of z, shaped (*shape, length). The last axis of `shape` is the batch."""
        return self.flow.transform(self._starts(shape))[0]

    def scales_and_log_densities(self, *shape: int) -> tuple[Tensor, Tensor]:
        scales, log_determinant = self.flow.transform(starts := self._starts(shape))
        log_density = _log_normal(starts, self.scale_mean, F.softplus(self.scale_rho))
        return scales, log_density - log_determinant

    def _starts(self, shape: tuple[int, ...]) -> Tensor:
        noise = normal((*shape, len(self.scale_mean)), self.scale_mean, len(shape) - 1)
        return torch.addcmul(self.scale_mean, F.softplus(self.scale_rho), noise)

    def _scaled(
        self, weight: Tensor, bias: Tensor | None, scales: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        if self.axis == 1:
            return weight * scales, bias
        return weight * scales.view(-1, 1, 1, 1), None if bias is None else bias * scales

    def means(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self._scaled(weight, bias, self.scales())

    def kl(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Estimate an upper bound on the KL divergence, using an auxiliary posterior r(z | W)."""
        scales, log_q = self.scales_and_log_densities()
        weight, bias = self._scaled(weight, bias, scales)
        drawn = torch.addcmul(weight, self.deviations()[0], normal(weight.shape, weight))
        projection = (self.summary @ drawn.movedim(self.axis, 0).flatten(1)).tanh().mean()
        moved, log_determinant = self.auxiliary_flow.transform(scales)
        log_r = _log_normal(
            moved, self.to_centre * projection, (self.to_width * projection).sigmoid()
        )
        return super().kl(weight, bias) + log_q - (log_r + log_determinant)


POSTERIORS = {kind.name: kind for kind in (MeanField, MultiplicativeFlow)}
