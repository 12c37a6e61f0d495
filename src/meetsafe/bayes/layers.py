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
    """A mix-in for a layer class, whose `weight` and `bias` become the posterior's means."""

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
        """Run the layer's own forward with one draw of the weights for the whole batch."""
        drawn = copy.copy(self)
        vars(drawn)["weight"], vars(drawn)["bias"] = self.posterior.draw(self.weight, self.bias)
        return super(Bayesian, drawn).forward(*args, **kwargs)

    def _deviation(self, operation: Any, inputs: Tensor) -> Tensor:
        """The outputs' deviation. It is found in float32, as squares overflow half precision."""
        wide = torch.promote_types(inputs.dtype, torch.float32)
        parts = (inputs, *self.posterior.deviations())
        variance = operation(*(None if p is None else p.to(wide).square() for p in parts))
        deviation: Tensor = variance.clamp(min=torch.finfo(variance.dtype).tiny).sqrt()
        return deviation.to(inputs.dtype)


class BayesianLinear(Bayesian, nn.Linear):  # type: ignore[misc]
    """An `nn.Linear` that draws its weights on every call, in eval mode too.

    For input shaped (N, features), each row `x` gets its own draw of the outputs,
    `x @ mean.T + bias + sqrt(x² @ deviation².T + bias_deviation²) * e` with `e ~ N(0, 1)`. This is
    local reparameterisation ([Kingma et al. 2015](https://arxiv.org/abs/1506.02557)). With "mnf",
    the first `x` is scaled by `z`. Input of any other shape gets one draw of the weights.

    Args:
        *args: As for `nn.Linear`.
        posterior: "mean-field", or "mnf" for multiplicative normalising flows.
        prior: "gaussian", "cauchy" or "gumbel".
        spread: The initial deviations, as in `convert`. The default suits training from scratch.
        **kwargs: As for `nn.Linear`.

    Raises:
        ValueError: If the posterior or prior is unknown, or `spread` is not in (0, 1].
    """

    def forward(self, input: Tensor) -> Any:
        # An image's tokens must all get the same weights, so only rows draw outputs directly.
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
    """An `nn.Conv2d` that draws its weights on every call, in eval mode too.

    With "mean-field", the whole batch gets one draw of the weights. With "mnf", each image `x` gets
    its own draw of the outputs, `z * conv(x, mean) + sqrt(conv(x², deviation²)) * e`, where
    `e ~ N(0, 1)` ([Louizos and Welling 2017](https://arxiv.org/abs/1703.01961)).

    Args:
        *args: As for `nn.Conv2d`.
        posterior: "mean-field", or "mnf" for multiplicative normalising flows.
        prior: "gaussian", "cauchy" or "gumbel".
        spread: The initial deviations, as in `convert`. The default suits training from scratch.
        **kwargs: As for `nn.Conv2d`.

    Raises:
        ValueError: If the posterior or prior is unknown, or `spread` is not in (0, 1].
    """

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
    """Tell whether a model draws any of its weights.

    Args:
        model: Any module.

    Returns:
        True if it is or contains a Bayesian layer.
    """
    return bool(bayesian_layers(model))


def kl(model: nn.Module) -> Tensor:
    """Sum `KL(posterior ‖ prior)` over a model's Bayesian layers.

    The training loss is `mean cross-entropy + kl(model) / number of training images`, the negative
    evidence lower bound ([Blundell et al. 2015](https://arxiv.org/abs/1505.05424)). Under the
    Gaussian prior, each weight adds `(deviation² + mean² - 1) / 2 - log(deviation)`. The Cauchy
    prior gives an unbiased estimate from one draw, and "mnf" gives one draw of an upper bound.

    Args:
        model: Any module.

    Returns:
        A differentiable scalar, which is 0 if the model has no Bayesian layers.
    """
    return sum((layer.kl() for layer in bayesian_layers(model).values()), torch.zeros(()))
