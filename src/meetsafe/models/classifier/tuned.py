"""Faster copies of a model, for searches whose results the exact model will check."""

import copy
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from meetsafe.models.classifier.core import Classifier, agree, running
from meetsafe.models.classifier.layers import LOGITS
from meetsafe.ops.layout import channels_last

# Below this many weights, casting costs more than bfloat16 saves.
MIN_WEIGHTS_FOR_BFLOAT16 = 50_000
FULL_TOLERANCE, LOW_TOLERANCE = 1e-3, 0.1


class Tuned(Classifier):
    """Runs on channels-last batches. A random model gets fresh draws, a whole batch at a time."""

    draws = 5
    repeatable = False
    shares_passes = True

    def normalised(self, images: Tensor) -> Tensor:
        return channels_last(super().normalised(images))

    def quick_logits(self, images: Tensor) -> Tensor:
        return self(images)

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        # The copy is always in eval mode.
        with running:
            yield


class LowPrecision(Tuned):
    def _scores(self, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            return super()._scores(images)

    def _input_type(self) -> torch.dtype:
        # The first convolution casts it, after any normalising that the model does itself.
        return torch.float32


class FullPrecisionHead(nn.Module):
    """bfloat16 logits would come in steps of 0.06, too coarse to find a boundary with."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return nn.functional.linear(features.float(), self.weight, self.bias)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _foldable(classifier: Classifier) -> list[tuple[str, str]]:
    """Convolutions and the batch norms that follow them, each used once.

    Hooks find them, so the model need not be traceable. A max pool may stand between the two if
    the norm's scales are positive.
    """
    sources: dict[int, tuple[Tensor, str, bool]] = {}
    pairs, calls = [], Counter[str]()
    names = {module: name for name, module in classifier.module.named_modules()}

    def seen(module: nn.Module, inputs: Any, output: Tensor) -> None:
        calls[names[module]] += 1
        _, conv, pooled = sources.get(id(inputs[0]), (None, None, False)) if inputs else [None] * 3
        if isinstance(module, nn.Conv2d):
            sources[id(output)] = output, names[module], False
        elif conv is not None and isinstance(module, nn.MaxPool2d):
            sources[id(output)] = output, conv, True
        elif conv is not None and isinstance(module, nn.BatchNorm2d):
            positive = not module.affine or bool((module.weight > 0).all())
            if module.track_running_stats and (positive or not pooled):
                pairs.append((conv, names[module]))

    with ExitStack() as hooks:
        for module in names:
            if type(module) in {nn.Conv2d, nn.MaxPool2d, nn.BatchNorm2d}:
                hooks.enter_context(module.register_forward_hook(seen))
        classifier.survey_pass()
    return [pair for pair in pairs if calls[pair[0]] == calls[pair[1]] == 1]


def _fold(module: nn.Module, conv_name: str, norm_name: str) -> None:
    conv: Any = module.get_submodule(conv_name)
    norm: Any = module.get_submodule(norm_name)
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight,
        conv.bias,
        norm.running_mean,
        norm.running_var,
        norm.eps,
        norm.weight,
        norm.bias,
    )
    module.set_submodule(norm_name, nn.Identity())


def _lower_precision(module: nn.Module, outputs: int) -> None:
    """Cast weights once; autocast would cast frozen ones on every call."""
    for name, layer in list(module.named_modules()):
        if type(layer) is nn.Linear and layer.out_features == outputs and name:
            module.set_submodule(name, FullPrecisionHead(layer))
        elif isinstance(layer, nn.Conv2d | nn.Linear):
            layer.to(torch.bfloat16)


def _copy(exact: Classifier, taps: Collection[str], *, fold: bool, low: bool) -> Classifier:
    module = copy.deepcopy(exact.module).requires_grad_(False)
    for submodule in module.modules():
        submodule.training = False
    # Folding changes what the convolution, and the pool after it, give.
    tapped = {exact.layers[name].path for name in taps if name != LOGITS}
    pools_tapped = any(isinstance(module.get_submodule(path), nn.MaxPool2d) for path in tapped)
    for conv, norm in _foldable(exact) if fold else ():
        if conv not in tapped and not pools_tapped:
            _fold(module, conv, norm)
    if low:
        _lower_precision(module, exact.outputs)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    kind = LowPrecision if low else Tuned
    return exact.variant(kind, replace(exact.model, module=module))


def _settings(exact: Classifier, low_precision: bool) -> Iterator[tuple[bool, bool]]:
    """Whether to fold and to lower precision, fastest first."""
    weights = list(exact.module.parameters())
    pays = sum(weight.numel() for weight in weights) >= MIN_WEIGHTS_FOR_BFLOAT16
    is_float32 = all(weight.dtype == torch.float32 for weight in weights)
    if low_precision and pays and is_float32 and has_bfloat16(exact.device):
        yield from [(True, True), (False, True)]
    yield from [(True, False), (False, False)]


def tuned(exact: Classifier, taps: Collection[str] = (), *, low_precision: bool) -> Classifier:
    """The fastest copy that answers and differentiates as the model does, or the model itself."""
    fast = _fastest(exact, taps, low_precision)
    if exact.sentinel is not None:
        fast = copy.copy(fast)
        fast.sentinel = _fastest(exact.sentinel, (), low_precision)
    return fast


def _fastest(exact: Classifier, taps: Collection[str], low_precision: bool) -> Classifier:
    probe = exact.probe()
    for fold, low in _settings(exact, low_precision):
        try:
            candidate = _copy(exact, taps, fold=fold, low=low)
            with torch.enable_grad(), exact.seeded():
                logits = candidate(probe.clone().requires_grad_())
                logits.sum().backward()
        except Exception:  # Any of it may be beyond a user's module; a slower copy still works.
            continue
        tolerance = LOW_TOLERANCE if low else FULL_TOLERANCE
        # A random model's answers cannot be compared, so it gets the safest copy.
        if (not fold and not low) if exact.is_random else agree(exact(probe), logits, tolerance):
            return candidate
    return exact
