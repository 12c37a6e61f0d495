"""A pretend GPU: the arithmetic is the CPU's, and the rules about devices are CUDA's or MPS's.

A tensor counts as being on the GPU if its storage carries a mark, so views follow their base.
Kernels, TF32, NCCL, the inside of a backward pass and the ONNX exporter are not imitated.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # Optimisers import it late, and it must see the real `torch.cuda`.
from torch import Tensor
from torch.overrides import TorchFunctionMode

MARK = "is_on_pretend_gpu"
# These take tensors from two devices, as they only copy between them or read a shape.
MIXING = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
MIXING |= {"__set__", "backward", "grad"}
# The host must wait for these, since it needs their values or the size of their result.
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
WAITING |= {"nonzero", "unique", "masked_select", "bincount"}
UPLOADING = {"tensor", "as_tensor", "new_tensor"}
DIVISIONS = {"div", "__truediv__", "true_divide"}


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [t for each in value for t in tensors_in(each)] if isinstance(value, list | tuple) else []
    )


def on_gpu(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), MARK)


class PretendGpu(TorchFunctionMode):
    """`waits` counts, by operation, each time that the host would wait for the GPU."""

    def __init__(self, kind):
        super().__init__()
        self.device, self.waits, self.convolved = torch.device(kind, 0), Counter(), set()
        self.paused = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if self.paused or name == "untyped_storage":
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, args[0])
        if name == "_parse_to":
            device, *rest = function(*args, **kwargs)
            return self.device if any(map(on_gpu, tensors_in(args))) else device, *rest
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._moved(name, *args, **kwargs)
        if name in ("__getitem__", "__setitem__"):
            return self._indexed(function, *args)
        return self._computed(function, name, args, kwargs)

    def _placed(self, result):
        for tensor in tensors_in(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            setattr(tensor.untyped_storage(), MARK, True)
        return result

    def _is_gpu(self, device):
        kind = torch.device(device).type
        if kind in ("cuda", "mps") and kind != self.device.type:
            raise RuntimeError(f"there is no {kind} device")
        return kind == self.device.type

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps", "grad") and on_gpu(tensor):
            if name == "grad":
                return self._placed(getter(tensor))
            return self.device if name == "device" else name == f"is_{self.device.type}"
        return getter(tensor)

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        if name in ("cpu", "cuda"):
            args, kwargs = (name,), {}
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        there = on_gpu(tensor) if device is None else self._is_gpu(device)
        if args and isinstance(args[0], Tensor):
            there = on_gpu(args[0])
        if crosses := there != on_gpu(tensor):
            self.waits["upload" if there else "download"] += 1
        layout = layout or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return self._placed(result) if there else result

    def _indexed(self, function, tensor, index, *value):
        indices, there = tensors_in(index), on_gpu(tensor)
        if not there and any(on_gpu(each) and each.ndim for each in indices):
            raise RuntimeError("a CPU tensor cannot be indexed from another device")
        # Assigning to a slice copies between devices, but assigning to chosen rows does not.
        scatters = any(each.ndim for each in indices)
        for each in tensors_in(value):
            if on_gpu(each) != there:
                if scatters and each.ndim:
                    raise RuntimeError("the values are on another device")
                self.waits["assignment"] += 1
        if there and any(i.dtype == torch.bool or not i.ndim or not on_gpu(i) for i in indices):
            self.waits["index"] += 1
        result = function(tensor, index, *value)
        return self._placed(result) if there else result

    def _computed(self, function, name, args, kwargs):
        given = args[:1] if name == "__deepcopy__" else tensors_in([args, kwargs])
        places = [on_gpu(each) for each in given]
        there = any(places)
        if there and name in ("numpy", "__array__"):
            raise TypeError("a tensor on another device cannot become a NumPy array")
        if there and not all(places) and name not in MIXING:
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            # A CPU tensor with no axes passes for a number, unless it is written to or stacked.
            strict = name in ("stack", "cat") or (in_place and not places[0])
            if strict or any(t.ndim for t, gpu in zip(given, places, strict=True) if not gpu):
                raise RuntimeError(f"{name} got tensors on more than one device")
        if there and (name in WAITING or (name == "copy_" and not all(places))):
            self.waits[name] += 1
        if name.startswith("new_") or name.endswith("_like") or name == "copy_":
            there = bool(places) and places[0]
        if kwargs.get("device") is not None and (there := self._is_gpu(kwargs["device"])):
            kwargs["device"] = "cpu"
        if there and name in UPLOADING:
            self.waits["upload"] += 1
        if there and kwargs.get("generator") is not None:
            raise RuntimeError("the generator is on another device")
        if there and name == "conv2d":
            self.convolved.add(args[0].dtype)
        if there and name in DIVISIONS and not kwargs and isinstance(args[1], int | float):
            return self._placed(args[0] * (1 / args[1]))  # This is how CUDA divides by a number.
        result = function(*args, **kwargs)
        return self._placed(result) if there else result


@contextmanager
def pretend_gpu(kind="cuda"):
    """Let this thread, and the threads that it starts, use the device "cuda" or "mps"."""
    gpu, generator = PretendGpu(kind), torch.Generator()
    answers = {
        "get_rng_state": lambda device=0: generator.get_state(),
        "set_rng_state": lambda state, device=0: generator.set_state(state),
        "manual_seed": generator.manual_seed,
    }
    if kind == "cuda":
        answers |= {
            "is_available": lambda: True,
            "is_bf16_supported": lambda *_, **__: True,
            "is_current_stream_capturing": lambda: False,
            "get_device_capability": lambda device=None: (7, 5),
            "mem_get_info": lambda device=None: (2**32, 2**32),
            "default_generators": (generator,),
        }
    run, export = threading.Thread.run, torch.onnx.export

    def run_in_mode(thread):
        with gpu:
            run(thread)

    def export_outside(*args, **kwargs):
        with patch.object(gpu, "paused", True), patch("torch.cuda.is_available", lambda: False):
            return export(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(getattr(torch, kind), **answers))
        stack.enter_context(patch("threading.Thread.run", run_in_mode))
        stack.enter_context(patch("torch.onnx.export", export_outside))
        stack.enter_context(patch("torch.accelerator.current_accelerator", lambda *_, **__: None))
        yield stack.enter_context(gpu)
