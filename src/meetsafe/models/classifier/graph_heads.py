"""Telling whether a TorchScript, exported or ONNX model has a head, from the operators it runs."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from meetsafe.models.classifier.core import Classifier

# The operators that apply weights, by their names in PyTorch and in ONNX.
WEIGHTED = re.compile(r"(batch|layer|group)norm|conv|gemm|matmul|^(addmm|mm|linear)$")
ACTIVATIONS = {"relu", "clip", "hardswish", "hardtanh", "silu", "sigmoid", "gelu", "tanh"}
FEWEST_FEATURES = 128
# Exporters fold a trunk's last norm into its convolution. A few real heads are convolutions too,
# so such a trunk is known only by its width, which is large and round.
FEWEST_CHANNELS, ROUND_WIDTH = 320, 64


class _LastLayer(TorchDispatchMode):
    """Records the kind and the output shape of the last operator that applies weights."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kind, self.is_activated = "", False
        self.shape: tuple[int, ...] = ()

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        output = result[0] if isinstance(result, tuple) else result
        if isinstance(output, Tensor):
            self.record(func.__name__.partition(".")[0], output.shape)
        return result

    def record(self, operator: str, shape: tuple[int, ...]) -> None:
        name = operator.lower().replace("_", "")
        if found := WEIGHTED.search(name):
            self.kind, self.shape, self.is_activated = found[0], shape, False
        self.is_activated |= name in ACTIVATIONS


def ends_in_features(classifier: Classifier, *, has_empty_head: bool) -> bool:
    """Whether the model's last weights belong to a trunk.

    Args:
        classifier: The model.
        has_empty_head: Whether it has a module that is named as a head but has no weights.
    """
    count, last = classifier.classes.count, _LastLayer()
    if operators := getattr(classifier.module, "onnx_operators", None):
        for operator in operators:
            last.record(operator, (1, count))
    else:
        probe = classifier.probe()[:1]
        with torch.no_grad(), last:
            classifier(probe)
    if count < 3 or count not in (*last.shape[1:2], *last.shape[-1:]):
        return False
    # A batch norm of flat vectors may follow a head.
    is_norm = last.kind.endswith("norm") and (last.kind != "batchnorm" or len(last.shape) == 4)
    if has_empty_head and (is_norm or (last.is_activated and count >= FEWEST_FEATURES)):
        return True
    if last.kind == "conv":
        return count >= FEWEST_CHANNELS and count % ROUND_WIDTH == 0 and last.is_activated
    return is_norm and count >= FEWEST_FEATURES
