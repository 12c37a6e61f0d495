"""Convolutions whose weights already lie as oneDNN wants them.

PyTorch otherwise rearranges them on every call, which is much of the time for a single image.
These are the operators that its own compiler uses. They give no gradients.
"""

from typing import Any

import torch
from torch import Tensor, nn

from meetsafe.classifier.core import Classifier, agree
from meetsafe.classifier.layers import watching

# Wide enough for bfloat16, which rounds differently in another order.
TOLERANCE = 0.03


class PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, input_shape: list[int]) -> None:
        super().__init__()
        # Some models read these from their layers.
        self.weight, self.bias = conv.weight, conv.bias
        self._settings = conv.padding, conv.stride, conv.dilation, conv.groups
        pack = torch.ops.mkldnn._reorder_convolution_weight
        self._packed = pack(conv.weight.detach(), *self._settings, input_shape)

    def forward(self, maps: Tensor) -> Tensor:
        convolve, maps = torch.ops.mkldnn._convolution_pointwise, maps.to(self.weight.dtype)
        output: Tensor = convolve(maps, self._packed, self.bias, *self._settings, "none", [], "")
        return output


def pack_convolutions(copy: Classifier) -> None:
    """Pack a tuned copy in place, or leave it as it is if its answers would change."""
    if copy.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    module, shapes = copy.module, dict[str, list[int]]()

    def seen(path: str, call: int, inputs: Any, output: Tensor) -> None:
        shapes[path] = list(inputs[0].shape)

    plain = {
        name: layer
        for name, layer in module.named_modules()
        if type(layer) is nn.Conv2d and layer.padding_mode == "zeros"
        if name and not (layer._forward_hooks or layer._forward_pre_hooks)
        if not isinstance(layer.padding, str)
    }
    probe = copy.probe()
    try:
        with watching(module, plain, seen):
            before = copy(probe)
        for name, shape in shapes.items():
            module.set_submodule(name, PackedConv(plain[name], shape))
        if agree(before, copy(probe), TOLERANCE) and copy(probe[:1]).isfinite().all():
            return
    except Exception:  # Another release, processor or model may not take them.
        pass
    for name, layer in plain.items():
        module.set_submodule(name, layer)
