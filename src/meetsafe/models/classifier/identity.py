"""Telling one model from another."""

import hashlib
from functools import lru_cache

import torch
from torch import Tensor, nn

from meetsafe.support.storage import tensor_digest

SMALL_TENSOR = 4096


def fingerprint(module: nn.Module) -> str:
    """A hash of the weights, whatever their names, device or float width."""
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


@torch.no_grad()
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
            if tensor is not None and tensor.is_floating_point():
                parts.append(_row_sums(tensor))
    sums = torch.cat([part.to(parts[0].device) for part in parts] or [torch.empty(0)])
    return sums.cpu().view(torch.uint8).numpy().tobytes()


def _row_sums(tensor: Tensor) -> Tensor:
    """Weigh the entries of each row unevenly, so that swapping two of them shows too."""
    if tensor.ndim < 2 or tensor.numel() <= SMALL_TENSOR:
        return tensor.flatten()
    if tensor.ndim == 4 and not tensor.is_contiguous():
        tensor = tensor.permute(0, 2, 3, 1)  # Channels-last weights then need no copy.
    rows = tensor.reshape(-1, tensor.shape[-1]) if len(tensor) == 1 else tensor.flatten(1)
    return rows.float().mv(_uneven_weights(rows.shape[1], rows.device))


@lru_cache(256)
def _uneven_weights(length: int, device: torch.device) -> Tensor:
    return (1 + torch.rand(length, generator=torch.Generator().manual_seed(0))).to(device)
