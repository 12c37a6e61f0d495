"""Dense and convolutional layers that draw their weights anew on every call."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from meetsafe.bayes.noise import normal
from meetsafe.bayes.posteriors import POSTERIORS, MeanField, MultiplicativeFlow
from meetsafe.bayes.priors import PRIORS
from meetsafe.support.registry import check_choice


def check_choices(posterior: str, prior: str, spread: float | None) -> None:
    check_choice("posterior", posterior, POSTERIORS)
    check_choice("prior", prior, PRIORS)
    if spread is not None and not 0 < spread <= 1:
        raise ValueError(f"spread must be above 0 and at most 1, not {spread}")


class Bayesian(nn.Module):
    """Goes before a layer class, whose `weight` and `bias` become the posterior's means."""

    weight: Tensor
    bias: Tensor | None
    posterior: MeanField

    def __init__(
        self,
        *args: Any,
        posterior: str = "mean-field",
        prior: str = "gaussian",
        spread: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.start_posterior(posterior, prior, spread)

    def start_posterior(self, posterior: str, prior: str, spread: float | None) -> None:
        check_choices(posterior, prior, spread)
        made = POSTERIORS[posterior](self.weight, self.bias is not None, prior, spread)
        self.posterior = made.to(self.weight).train(self.training)

    def kl(self) -> Tensor:
        """KL(posterior ‖ prior), summed over the weights; for flows, one draw of its bound."""
        return self.posterior.kl(self.weight, self.bias)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The layer's own forward, on one draw of weights for the whole batch."""
        drawn = copy.copy(self)
        vars(drawn)["weight"], vars(drawn)["bias"] = self.posterior.draw(self.weight, self.bias)
        return super(Bayesian, drawn).forward(*args, **kwargs)

    def _deviation(self, operation: Any, inputs: Tensor) -> Tensor:
        """Of the outputs. Squares need at least float32: they leave half precision's range."""
        wide = torch.promote_types(inputs.dtype, torch.float32)
        parts = (inputs, *self.posterior.deviations())
        variance = operation(*(None if p is None else p.to(wide).square() for p in parts))
        deviation: Tensor = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        return deviation.to(inputs.dtype)


class BayesianLinear(Bayesian, nn.Linear):  # type: ignore[misc]
    """`nn.Linear`'s arguments, then `posterior`, `prior` and `spread` as `convert` takes them."""

    def forward(self, input: Tensor) -> Any:
        # An image's tokens must all meet the same weights, so only rows draw outputs directly.
        return self.passes(input, 1)[0] if input.ndim == 2 else super().forward(input)

    def passes(self, rows: Tensor, count: int) -> Tensor:
        """Independent draws of each row's outputs, shaped (count, N, outputs)."""
        scaled = rows
        if isinstance(self.posterior, MultiplicativeFlow):
            scaled = rows * self.posterior.scales(count, len(rows))
        mean = F.linear(scaled, self.weight, self.bias)
        noise = normal((count, len(rows), self.out_features), mean, image_axis=1)
        return mean + self._deviation(F.linear, rows) * noise


class BayesianConv2d(Bayesian, nn.Conv2d):
    """`nn.Conv2d`'s arguments, then `posterior`, `prior` and `spread` as `convert` takes them."""

    def forward(self, input: Tensor) -> Any:
        if not isinstance(self.posterior, MultiplicativeFlow) or input.ndim != 4:
            return super().forward(input)
        scales = self.posterior.scales(len(input))[..., None, None]
        mean = self._conv_forward(input, self.weight, self.bias) * scales
        # Drawn channels-last, as the maps are wherever speed matters.
        noise = normal(mean.movedim(1, -1).shape, mean, image_axis=0).movedim(-1, 1)
        return torch.addcmul(mean, self._deviation(self._conv_forward, input), noise)


def bayesian_layers(model: nn.Module) -> dict[str, Bayesian]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Bayesian)}


def is_bayesian(model: nn.Module) -> bool:
    return bool(bayesian_layers(model))


def kl(model: nn.Module) -> Tensor:
    """The sum over a model's Bayesian layers. Add it, over the training set's size, to the loss."""
    return sum((layer.kl() for layer in bayesian_layers(model).values()), torch.zeros(()))
