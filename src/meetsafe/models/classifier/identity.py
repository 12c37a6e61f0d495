"""Hashes of a model's weights, which tell whether it is the same model."""

import hashlib

import torch
from torch import Tensor, nn

from meetsafe.models.classifier.modes import plain_mode
from meetsafe.ops.devices import cached_constant
from meetsafe.support.storage import tensor_digest

SMALL_TENSOR = 4096


def fingerprint(module: nn.Module) -> str:
    """Return a hash of the weights that ignores their names, device and float type."""
    # An ONNX model must be the same model whether or not it could be converted.
    if isinstance(digest := getattr(module, "onnx_digest", None), str):
        return digest
    digests = {
        tensor_digest(_plain(value))
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and not name.endswith("num_batches_tracked")
    }
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def _plain(tensor: Tensor) -> Tensor:
    if tensor.is_quantized:
        return tensor.dequantize()
    return tensor.float() if tensor.is_floating_point() else tensor


@plain_mode()
def checksum(network: nn.Module) -> bytes:
    """Return bytes that change when any weight does, at a fraction of a fingerprint's cost.

    It reads every weight. PyTorch's version counters would be cheaper, but they miss fused
    optimisers, `.data` and NumPy views. A move to another device or type may change it too.
    """
    # `parameters()` builds a name for each tensor, which costs as much as a small model's pass.
    modules, seen, parts = [network], {network}, []
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            # An integer scalar is a batch norm's counter, which plays no part in a prediction.
            if tensor is not None and (tensor.ndim or tensor.is_floating_point()):
                parts.append(_row_sums(tensor.dequantize() if tensor.is_quantized else tensor))
    if len({part.device for part in parts}) > 1:
        parts = [part.cpu() for part in parts]
    sums = torch.cat(parts or [torch.empty(0)])
    return sums.cpu().view(torch.uint8).numpy().tobytes()


def _row_sums(tensor: Tensor) -> Tensor:
    """Return weighted row sums, which change if two entries swap. Small tensors are kept whole."""
    if tensor.ndim == 1:
        return tensor
    if tensor.numel() <= SMALL_TENSOR:
        return tensor.flatten()
    if tensor.ndim == 4 and not tensor.is_contiguous():
        tensor = tensor.permute(0, 2, 3, 1)  # Channels-last weights then need no copy.
    rows = tensor.reshape(-1, tensor.shape[-1]) if len(tensor) == 1 else tensor.flatten(1)
    rows = rows.float()
    return rows.mv(_uneven_weights(rows, rows.shape[1]))


@cached_constant
def _uneven_weights(length: int) -> Tensor:
    return 1 + torch.rand(length, generator=torch.Generator().manual_seed(0))
