"""Many passes through a Bayesian model."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from meetsafe.bayes.layers import BayesianLinear, bayesian_layers
from meetsafe.bayes.noise import many_passes
from meetsafe.ops.layout import CHANNELS_LAST_BATCH, channels_last


def sample(model: nn.Module, images: Tensor, passes: int = 20) -> Tensor:
    """Run a Bayesian model several times, with new weights each time.

    If only the last layer is Bayesian, the layers before it run once.

    Args:
        model: A module that returns one tensor. Its mode is not changed, so call `eval` first.
        images: A batch, as the model takes it.
        passes: How many draws to make.

    Returns:
        The outputs, shaped (passes, N, classes). The prediction is `.softmax(-1).mean(0)`.

    Raises:
        ValueError: If `passes` is less than 1.
    """
    if passes < 1:
        raise ValueError(f"passes must be at least 1, not {passes}")
    if images.ndim == 4 and len(images) >= CHANNELS_LAST_BATCH:
        # `.view` on a feature map fails in the faster layout.
        with suppress(RuntimeError):
            return repeated(model, lambda: model(channels_last(images)), passes)
    return repeated(model, lambda: model(images.clone()), passes)


@many_passes()
def repeated(model: nn.Module, run: Callable[[], Tensor], passes: int) -> Tensor:
    """Stack the results of `run` over passes. If only the head is random, it runs once."""
    layers, calls = list(bayesian_layers(model).values()), []
    head = layers[0] if len(layers) == 1 and isinstance(layers[0], BayesianLinear) else None
    with ExitStack() as hooks:
        if head is not None:
            states = [_random_state(head)]

            def seen(layer: nn.Module, inputs: Any, output: Tensor) -> None:
                calls.append((inputs, output.detach().clone()))

            watch = head.register_forward_pre_hook(lambda *_: states.append(_random_state(head)))
            hooks.enter_context(watch)
            hooks.enter_context(head.register_forward_hook(seen, prepend=True))
        first = run()
    # A trunk that drew random numbers of its own must run every time.
    if head is not None and len(calls) == 1 and torch.equal(*states):
        inputs, output = calls[0]
        if inputs and (sign := sign_between(output, first)):
            return sign * head.passes(inputs[0], passes).to(first.dtype)
    return torch.stack([first, *(run() for _ in range(passes - 1))])


def sign_between(output: Tensor, logits: Tensor) -> int:
    """1 if a layer's output is the logits, -1 if it is their negation, and otherwise 0."""
    if output.ndim != 2 or output.shape != logits.shape:
        return 0
    output, logits = output.detach().float().nan_to_num(), logits.detach().float().nan_to_num()
    return next((sign for sign in (1, -1) if torch.equal(sign * output, logits)), 0)


def _random_state(layer: BayesianLinear) -> Tensor:
    device = layer.weight.device
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *own])
