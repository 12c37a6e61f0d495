"""Finding a model's layers, and capturing their outputs."""

import difflib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meetsafe.bayes.layers import Bayesian
from meetsafe.support.feedback import short_list

LOGITS, INPUT = "logits", ":input"
MAX_BLOCKS = 12
# A module that holds more than this share of the model's layers is a container, not a block.
CONTAINER_SHARE = 1 / 3


@dataclass(frozen=True)
class Layer:
    """One call of a module: `call` counts from 1, since a module may be used at several places."""

    path: str
    call: int
    shape: tuple[int, ...]
    channels_last: bool
    is_input: bool = False

    @property
    def width(self) -> int:
        return self.shape[-1 if self.channels_last else 0]

    def arranged(self, output: Tensor) -> Tensor:
        """Copy the output as (N, channels, positions), so that in-place layers cannot change it."""
        output = output.movedim(-1, 1) if self.channels_last else output
        copy = output.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        return copy.view(*copy.shape[:2], -1)


@contextmanager
def watching(
    model: nn.Module, paths: Iterable[str], seen: Callable[[str, int, Any, Tensor], None]
) -> Iterator[None]:
    """Call `seen(path, call, inputs, output)` whenever one of these modules returns a tensor."""
    calls: Counter[str] = Counter()

    def hook(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        calls[path] += 1
        if isinstance(output, Mapping):
            output = tuple(output.values())
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, Tensor) and output.is_floating_point():
            seen(path, calls[path], inputs, output)

    with ExitStack() as hooks:
        for path in paths:
            hooks.enter_context(
                model.get_submodule(path).register_forward_hook(partial(hook, path))
            )
        yield


def _width(module: nn.Module) -> tuple[int, bool] | None:
    """Return a layer's number of output channels and whether they are last, if it declares them."""
    is_leaf = isinstance(module, Bayesian) or not any(module.children())
    for attribute in ("out_channels", "num_features", "out_features"):
        if isinstance(width := getattr(module, attribute, None), int) and is_leaf:
            return width, attribute == "out_features"
    return (module.normalized_shape[-1], True) if isinstance(module, nn.LayerNorm) else None


@contextmanager
def survey(model: nn.Module, count: int) -> Iterator[dict[str, Layer]]:
    """Record the layers that run while `count` images pass, in the order in which they finish.

    The dictionary is filled when the block ends. A module's last call has its plain name;
    earlier calls are `name#1`, `name#2` and so on. The input of a dense layer is `name:input`.
    """
    layers: list[Layer] = []
    latest_width = (0, False)

    def seen(path: str, call: int, inputs: Any, output: Tensor) -> None:
        nonlocal latest_width
        width, last = latest_width = _width(model.get_submodule(path)) or latest_width
        if output.ndim >= 2 and len(output) == count:
            # The channel axis is the one whose length matches the last declared width.
            if (output.shape[1] == width) != (output.shape[-1] == width):
                last = output.shape[-1] == width
            elif output.shape[1] != width:
                last = output.ndim == 3
            if isinstance(model.get_submodule(path), nn.Linear) and output.ndim == 2 and inputs:
                layers.append(Layer(path, call, tuple(inputs[0].shape[1:]), True, is_input=True))
            layers.append(Layer(path, call, tuple(output.shape[1:]), last))

    paths = [p for p, m in model.named_modules() if p and not isinstance(m, torch.jit.ScriptModule)]
    named: dict[str, Layer] = {}
    with watching(model, paths, seen):
        yield named
    final = {layer.path: layer.call for layer in layers}
    for layer in layers:
        call = f"#{layer.call}" if layer.call < final[layer.path] else ""
        named[layer.path + call + INPUT * layer.is_input] = layer


def main_blocks(layers: Mapping[str, Layer], outputs: int) -> list[str]:
    """Return the model's main stages in order: its outermost modules that are not containers."""
    layers = {name: layer for name, layer in layers.items() if not layer.is_input}
    paths = [layer.path for layer in layers.values()]
    inside = Counter(path[:i] for path in paths for i, mark in enumerate(path) if mark == ".")
    containers = {path for path, steps in inside.items() if steps > CONTAINER_SHARE * len(paths)}
    stages = set(paths) - containers
    names = [
        name
        for name, layer in layers.items()
        if layer.path in stages
        and not any(layer.path.startswith(f"{stage}.") for stage in stages)
        and layer.shape != (outputs,)
    ]
    # Prefer layers that give feature maps or tokens. A network of dense layers has none.
    names = [name for name in names if max(layers[name].shape[1:], default=1) > 1] or names
    # If there are blocks of several layers, skip single layers such as an activation or dropout.
    built = [name for name in names[1:] if inside[layers[name].path]]
    names = names[:1] + built if len(built) > 1 else names
    step = -(-len(names) // MAX_BLOCKS)
    return names[::-step][::-1] if names else [LOGITS]


def unknown_layer(name: str, layers: Mapping[str, Layer], suggested: Iterable[str]) -> ValueError:
    close = difflib.get_close_matches(name, layers) or suggested
    return ValueError(f"the model has no layer {name!r} to tap; try {short_list(close)}")
