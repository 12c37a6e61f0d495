"""Telling one model from another."""

import hashlib
from itertools import chain

from torch import Tensor, nn

from meetsafe.storage import tensor_digest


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


def revision(module: nn.Module) -> int:
    """A cheap number that changes when weights are replaced or updated in place."""
    tensors = chain(module.parameters(), module.buffers())
    return hash(tuple((t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors))
