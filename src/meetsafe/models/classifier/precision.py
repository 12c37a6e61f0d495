"""Switching off TF32 and the like, with which PyTorch rounds the inputs of float32 products.

PyTorch has an old and a new set of flags for this. Setting an old flag overwrites new ones, and
reading an old flag raises an error unless the new ones agree with it. `torch.export` and some
models read the old flags, so both sets are switched together.
"""

from collections.abc import Callable

import torch
from torch.backends import cudnn

# The new flags. Parents come first, since a flag that is "none" takes its parent's value.
FLAGS = [("generic", "all")] + [
    (backend, operation)
    for backend in ("cuda", "mkldnn")
    for operation in ("all", "conv", "rnn", "matmul")
]
# The public `mkldnn.fp32_precision` reads one flag and sets another, so it cannot restore them.
_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter


def switch_off_tf32() -> Callable[[], None]:
    """Make the whole process compute in true float32, and return a function that undoes it."""
    before = [_get(*flag) for flag in FLAGS]
    try:
        allow_tf32 = cudnn.allow_tf32
    except RuntimeError:
        allow_tf32 = _hidden_allow_tf32()
    cudnn.allow_tf32 = False
    for flag in FLAGS:
        _set(*flag, "ieee")
    # With the new flags at "ieee", this one can be read whatever its value.
    matmul = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        cudnn.allow_tf32 = allow_tf32
        torch.set_float32_matmul_precision(matmul)
        for flag, value in zip(FLAGS, before, strict=True):
            _set(*flag, "none")
            if _get(*flag) != value:
                _set(*flag, value)

    return restore


def _hidden_allow_tf32() -> bool:
    """Find the old cuDNN flag's value when the new flags contradict it. This changes them."""
    for operation in ("conv", "rnn"):
        _set("cuda", operation, "tf32")
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:
        return False
