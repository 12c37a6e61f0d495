"""Telling one model from another."""

import hashlib

from torch import Tensor, nn

from meetsafe.models.classifier.core import Classifier
from meetsafe.support.storage import tensor_digest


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


def fingerprints(classifier: Classifier) -> list[str]:
    """Of the model, and of its sentinel if it has one."""
    return [fingerprint(member.module) for member in classifier.members]


def revision(classifier: Classifier) -> int:
    """A cheap number that changes when weights are replaced or updated in place."""
    # `parameters()` builds a name for each, which costs as much as a small model's pass.
    modules, marks = [member.module for member in classifier.members], []
    seen = set(modules)
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in seen:
                seen.add(child)
                modules.append(child)
        for tensor in (*module._parameters.values(), *module._buffers.values()):
            if tensor is not None:
                marks += [tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version]
    return hash(tuple(marks))
