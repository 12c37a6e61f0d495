"""Making faster copies of a module: batch norms folded, channels last, and bfloat16."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from meetsafe.models.classifier.execution import Execution, TunedCopy
from meetsafe.models.classifier.packed import pack_convolutions
from meetsafe.ops.closeness import agree
from meetsafe.support.randomness import seeded

if TYPE_CHECKING:
    from meetsafe.models.classifier.core import Classifier

# The fewest weights at which bfloat16 pays for its casts in a search, and for its noise in a guard.
BFLOAT16_SEARCH_WEIGHTS, BFLOAT16_GUARD_WEIGHTS = 50_000, 500_000
FULL_TOLERANCE, LOW_TOLERANCE = 1e-3, 0.1


class FullPrecisionHead(nn.Linear):
    """Keeps the last layer in float32, since bfloat16 logits come in steps as large as 0.06."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__(head.in_features, head.out_features, device="meta")
        self.weight, self.bias = head.weight, head.bias

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return nn.functional.linear(input.float(), self.weight, self.bias)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # The public `torch.cpu.get_capabilities` is missing from PyTorch 2.9.
    checks = torch.cpu._is_avx512_bf16_supported, torch.cpu._is_amx_tile_supported
    return device.type == "cpu" and any(check() for check in checks)


def _foldable(classifier: "Classifier") -> list[tuple[str, str]]:
    """Find the convolutions that a batch norm follows, where both are used only once.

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
        single_pass = Execution(generator=torch.Generator())
        classifier.run_with(single_pass)(classifier.model.one_batch(classifier.probe()[:1]))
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


def unfuse_attention(module: nn.Module) -> None:
    """Make timm's attention use plain products, whose bfloat16 gradient is far faster on a CPU."""
    for layer in module.modules():
        if getattr(layer, "fused_attn", False):
            vars(layer)["fused_attn"] = False


def _copy(exact: "Classifier", execution: Execution, *, fold: bool, bfloat16: bool) -> TunedCopy:
    module, layers = copy.deepcopy(exact.module).requires_grad_(False), exact.description.layers
    for submodule in module.modules():
        submodule.training = False
    # Folding changes the output of the convolution, and of a pool after it.
    tapped = {layers[name].path for name in execution.taps if name in layers}
    pools_tapped = any(isinstance(module.get_submodule(path), nn.MaxPool2d) for path in tapped)
    for conv, norm in _foldable(exact) if fold else ():
        if conv not in tapped and not pools_tapped:
            _fold(module, conv, norm)
    if bfloat16:
        _lower_precision(module, exact.description.outputs)
        if exact.module_device.type == "cpu" and not execution.inference_only:
            unfuse_attention(module)
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
    return TunedCopy(module, bfloat16)


def _candidates(exact: "Classifier", execution: Execution) -> Iterator[tuple[bool, bool]]:
    """Yield whether to fold and whether to use bfloat16, from the fastest to the safest."""
    weights = list(exact.module.parameters())
    fewest = BFLOAT16_GUARD_WEIGHTS if execution.inference_only else BFLOAT16_SEARCH_WEIGHTS
    pays = execution.low_precision and sum(weight.numel() for weight in weights) >= fewest
    is_float32 = all(weight.dtype == torch.float32 for weight in weights)
    # A random model's answers cannot be compared, so it gets only the safest copy.
    if not exact.description.is_random:
        if pays and is_float32 and has_bfloat16(exact.module_device):
            yield from [(True, True), (False, True)]
        yield True, False
    yield False, False


@torch.inference_mode(False)
@torch.no_grad()
def fastest_copy(exact: "Classifier", execution: Execution) -> TunedCopy | None:
    """Return the fastest copy that answers as the model does, or None if there is none."""
    probe, is_random = exact.probe(), exact.description.is_random
    # Judging must be repeatable, and a copy of such a model is not.
    if execution.inference_only and (is_random or exact.description.batch_dependent):
        return None
    for fold, bfloat16 in _candidates(exact, execution):
        try:
            tuned = _copy(exact, execution, fold=fold, bfloat16=bfloat16)
            candidate = replace(exact, copy=tuned)
            with torch.enable_grad(), seeded(exact.seed, exact.module_device):
                logits = candidate(probe.clone().requires_grad_(not execution.inference_only))
                if not execution.inference_only:
                    logits.sum().backward()
        except Exception:  # Any of it may be beyond a user's module; a slower copy still works.
            continue
        if is_random or agree(exact(probe), logits, LOW_TOLERANCE if bfloat16 else FULL_TOLERANCE):
            if execution.inference_only and exact.module_device.type == "cpu":
                pack_convolutions(tuned.module, candidate, probe[:1])
            return tuned
    return None
