"""Convolutions whose weights are stored in the layout that oneDNN uses for small batches.

PyTorch otherwise rearranges them on every call, which is much of the time for a single image.
These are the operators that its own compiler uses. They give no gradients.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from meetsafe.ops.closeness import agree

# Weights are packed for one input shape, and are slow on any other. So only batches of up to
# MOST_IMAGES are packed, and the last SHAPES_KEPT shapes are cached.
MOST_IMAGES, SHAPES_KEPT = 3, 2
# This tolerance allows for bfloat16, whose rounding depends on the order of the sums.
TOLERANCE = 0.03


class PackedConv:
    """Replaces a convolution's `forward`, and uses packed weights for small batches."""

    def __init__(self, conv: nn.Conv2d) -> None:
        self._plain, self._bias, self._type = conv.forward, conv.bias, conv.weight.dtype
        self._settings = conv.padding, conv.stride, conv.dilation, conv.groups
        pack = torch.ops.mkldnn._reorder_convolution_weight
        self._packed = lru_cache(SHAPES_KEPT)(partial(pack, conv.weight.detach(), *self._settings))

    def __call__(self, maps: Tensor) -> Tensor:
        if len(maps) > MOST_IMAGES or maps.ndim != 4:
            return self._plain(maps)
        given = maps.to(self._type), self._packed(maps.shape), self._bias, *self._settings
        output: Tensor = torch.ops.mkldnn._convolution_pointwise(*given, "none", [], "")
        return output


def pack_convolutions(module: nn.Module, run: Callable[[Tensor], Tensor], probe: Tensor) -> None:
    """Pack the convolutions of our own copy in place, unless that changes `run(probe)`."""
    if not torch.backends.mkldnn.is_available():
        return
    convolutions = [
        layer
        for layer in module.modules()
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
        # A hook may set the weights anew on each call.
        if not (
            isinstance(layer.padding, str) or layer._forward_pre_hooks or "forward" in vars(layer)
        )
    ]
    before = run(probe)
    with suppress(Exception):  # Another release, processor or model may not take them.
        for layer in convolutions:
            vars(layer)["forward"] = PackedConv(layer)
        if agree(before, run(probe), TOLERANCE):
            return
    for layer in convolutions:
        vars(layer).pop("forward", None)
