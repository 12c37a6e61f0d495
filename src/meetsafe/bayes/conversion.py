"""Bayesian copies of trained models."""

import copy
import difflib
from collections.abc import Sequence
from functools import cache

import torch
from torch import fx, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from meetsafe.bayes.layers import Bayesian, BayesianConv2d, BayesianLinear, check_choices
from meetsafe.support.feedback import first_line, short_list
from meetsafe.support.randomness import seeded

SPREAD = 0.02


def convert(
    model: nn.Module,
    layers: str | Sequence[str] = "last",
    *,
    posterior: str = "mean-field",
    prior: str = "gaussian",
    spread: float | None = SPREAD,
    seed: int = 0,
) -> nn.Module:
    """Copy a model, and make some of its dense and convolutional layers Bayesian.

    Each chosen layer's weights become the means of its posterior, under their old names.

    Args:
        model: Any module. It is left as it is.
        layers: "last", "all", or names from `named_modules`. A block's name selects every dense
            and convolutional layer in it.
        posterior: "mean-field", or "mnf" for multiplicative normalising flows.
        prior: "gaussian", "cauchy" or "gumbel". It matters only in training.
        spread: Each weight's initial deviation, as a share of the root-mean-square weight of its
            output unit. None gives the paper's values for training from scratch.
        seed: Decides the flows' initial weights.

    Returns:
        The Bayesian copy.

    Raises:
        ValueError: If an option or a layer's name is unknown, or `spread` is not in (0, 1]. Also if
            the model cannot be copied, has lazy layers that have not run, or has no layer to
            convert, as with an exported or scripted model.
    """
    check_choices(posterior, prior, spread)
    if not isinstance(model, nn.Module):
        raise ValueError(f"convert takes an nn.Module, not {type(model).__name__}")
    with torch.inference_mode(False), seeded(seed):
        try:
            converted = copy.deepcopy(model)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"the model cannot be copied: {first_line(error)}") from error
        names = chosen_layers(converted, layers)
        for layer in map(converted.get_submodule, names):
            if not isinstance(layer, Bayesian):
                _recast(layer).start_posterior(posterior, prior, spread)
    for block in converted.modules():
        if isinstance(block, nn.TransformerEncoderLayer):
            # Its fused path reads the means and never calls the layers.
            block.activation_relu_or_gelu = 0
    return converted


def chosen_layers(model: nn.Module, layers: str | Sequence[str]) -> list[str]:
    """Return the names of the dense and convolutional layers that `layers` stands for."""
    # Attention reads its output layer's weights itself, so that layer would never draw.
    found = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and not isinstance(layer, NonDynamicallyQuantizableLinear)
    ]
    if not found:
        raise ValueError(
            "the model has no nn.Linear or nn.Conv2d to make Bayesian; an exported or scripted "
            "model hides its layers, so give the original"
        )
    if layers in ("all", "last"):
        return found if layers == "all" else [_last_called(model, found)]
    chosen: list[str] = []
    for wanted in [layers] if isinstance(layers, str) else layers:
        if not (within := [name for name in found if f"{name}.".startswith(f"{wanted}.")]):
            close = short_list(difflib.get_close_matches(wanted, found) or found)
            raise ValueError(f"no dense or convolutional layer is in {wanted!r}; try {close}")
        chosen += within
    if not chosen:
        raise ValueError('layers is empty; give "last", "all" or names')
    return list(dict.fromkeys(chosen))


def _last_called(model: nn.Module, names: list[str]) -> str:
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module: nn.Module, name: str) -> bool:
            return name in names or super().is_leaf_module(module, name)

    try:
        # Tracing leaves its constants, and whatever `forward` sets, on the module.
        nodes = Tracer().trace(copy.deepcopy(model).eval()).nodes
    except Exception:  # Not every forward can be traced; most declare their layers in order.
        return names[-1]
    called = [str(node.target) for node in nodes if node.op == "call_module"]
    ordered = [n for path in called for n in names if f"{n}.".startswith(f"{path}.")]
    return (ordered or names)[-1]


def _recast(layer: nn.Module) -> Bayesian:
    """Change the layer's class in place, so that its hooks, ties and settings all carry over."""
    if any(map(nn.parameter.is_lazy, layer.parameters())):
        raise ValueError("the model has lazy layers with no weights yet; run it once first")
    if parametrize.is_parametrized(layer):
        # `remove_parametrizations` would edit a class that the user's own layer shares.
        values = {name: getattr(layer, name) for name in layer.get_submodule("parametrizations")}  # type: ignore[attr-defined]
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value.detach()))
    kind: type = type(layer)
    layer.__class__ = _bayesian_class(kind)
    assert isinstance(layer, Bayesian)
    return layer


@cache
def _bayesian_class(kind: type) -> type:
    known = {nn.Linear: BayesianLinear, nn.Conv2d: BayesianConv2d}
    return known.get(kind) or type(f"Bayesian{kind.__name__}", (Bayesian, kind), {})
