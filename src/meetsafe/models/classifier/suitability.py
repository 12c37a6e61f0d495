"""Refusing a model whose outputs are not the scores of classes, or that is fed the wrong range."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import UnflattenedModule

from meetsafe.data.images import spread_rows
from meetsafe.data.sources import Source
from meetsafe.models.classifier.core import Classifier
from meetsafe.models.classifier.graph_heads import FEWEST_FEATURES, ends_in_features
from meetsafe.models.classifier.outputs import SoftmaxRecorder, find_scores, multi_label_error

HEAD_NAME = re.compile(
    r"(^|\.)(fc\d?|heads?|head_dist|classifier|classif|last_linear|linear)(\.|$)"
)
TRUNK_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)

SAMPLE, FEWEST_IMAGES = 16, 8
# The deviation of logits from image to image. Trained models that are fed rightly have 1 to 4.
FLAT_SPREAD, LIVELY_SPREAD = 0.25, 0.5
# How many times more the logits must vary under another range before it is blamed.
LIVELIER = 10


@dataclass(frozen=True)
class Call:
    """A call of a module that has no submodules, or has weights of its own."""

    name: str
    module: nn.Module
    given: Any
    result: Any


@contextmanager
def _hooked(hooks: dict[nn.Module, Callable[..., None]]) -> Iterator[None]:
    with ExitStack() as stack, torch.no_grad():
        for module, hook in hooks.items():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_hook(hook))
        yield


def calls_in(classifier: Classifier) -> list[Call]:
    """Return the layers that run for one probe image, in the order in which they finish."""
    calls = []

    def record(name: str, module: nn.Module, given: Any, result: Any) -> None:
        calls.append(Call(name, module, given[0] if given else None, result))

    layers = classifier.model.module.named_modules()
    wanted = {
        m: n for n, m in layers if hasattr(m, "weight") or not any(True for _ in m.children())
    }
    with _hooked({module: partial(record, name) for module, name in wanted.items()}):
        classifier(classifier.probe()[:1])
    return calls


def check_suitable(classifier: Classifier, source: Source | None) -> None:
    """Refuse a model that would be guarded in a meaningless way.

    Args:
        classifier: The model, with the normalisation that it will be given.
        source: Real images to try it on, or None if its input range is not in doubt.

    Raises:
        ValueError: If it has no head, has several sigmoids, or wants another input range.
    """
    if _is_headless(classifier):
        raise ValueError(
            f"the model has no classification head: its {classifier.classes.count:,} outputs are "
            "features, not classes. Give the model together with its trained head; for timm, "
            "create it with your num_classes and load your weights"
        )
    if _is_multi_label(classifier):
        raise multi_label_error(classifier.classes.count)
    if source is not None and _is_trained(classifier.model.module):
        _check_range(classifier, source)


def _is_onnx(module: nn.Module) -> bool:
    return hasattr(module, "onnx_digest")


def _is_headless(classifier: Classifier) -> bool:
    module = classifier.module
    if _is_onnx(module) or isinstance(module, torch.jit.ScriptModule | UnflattenedModule):
        heads = (m for n, m in module.named_modules() if HEAD_NAME.fullmatch(n.rpartition(".")[2]))
        has_empty_head = any(not head.state_dict() for head in heads)
        return ends_in_features(classifier, has_empty_head=has_empty_head)
    calls, count = calls_in(classifier), classifier.classes.count
    weighted = [i for i, call in enumerate(calls) if _weight(call.module) is not None]
    if not weighted or not isinstance((last := calls[-1]).result, Tensor):
        return False
    final, *after = (call.module for call in calls[weighted[-1] :])
    # A trunk whose head was cut off ends in a normalisation of as many features as it returns.
    if isinstance(final, TRUNK_NORMS) and FEWEST_FEATURES <= count == len(final.weight):
        return True
    if count < 3 or last.result[:1].numel() != count:
        return False
    if isinstance(last.module, nn.Identity) and HEAD_NAME.search(last.name):
        # An identity is harmless if it only passes on what a real head gave.
        return not (isinstance(final, nn.Linear | nn.Conv2d) and all(map(_passes_on, after)))
    return "pooler" in last.name.split(".")


def _weight(module: nn.Module) -> Tensor | None:
    return weight if isinstance(weight := getattr(module, "weight", None), Tensor) else None


def _passes_on(module: nn.Module) -> bool:
    harmless = nn.Identity | nn.Dropout | nn.Flatten | nn.Softmax | nn.LogSoftmax
    return isinstance(module, harmless) or "Pool" in type(module).__name__


def _is_multi_label(classifier: Classifier) -> bool:
    module = classifier.model.module
    config = getattr(module, "config", None)
    if getattr(config, "problem_type", None) == "multi_label_classification":
        return bool(getattr(config, "num_labels", 1) > 1)
    outputs: list[Any] = []
    with _hooked({module: lambda *call: outputs.append(call[-1])}), SoftmaxRecorder() as recorder:
        logits = classifier(classifier.probe()[:1])
    if isinstance(module, torch.jit.ScriptModule):
        # Scripted code cannot be watched while it runs, but its last step can be read.
        graph = module.inlined_graph
        ends_so = next(graph.outputs()).node().kind().startswith("aten::sigmoid")
        return bool(ends_so and logits.min() >= 0)
    if not outputs or not recorder.is_sigmoid:
        return False
    scores = find_scores(
        outputs[-1], classifier.model.batch_limits[0], classifier.description.place
    )
    return scores.shape[1] > 1 and torch.equal(
        recorder.after.flatten().to(scores), scores.flatten()
    )


def _is_trained(module: nn.Module) -> bool:
    """Whether any layer has left its initial values. Untrained logits are flat in any range."""
    if (_is_onnx(module) or isinstance(module, torch.jit.ScriptModule)) and not module.state_dict():
        return True  # Its weights are part of its graph, which was made to be deployed.
    for layer in module.modules():
        weight, bias = _weight(layer), getattr(layer, "bias", None)
        if weight is not None and isinstance(bias, Tensor) and bias.any():
            # Biases start at zero, or else within this bound together with the weights.
            bound = 1.01 * weight[0].numel() ** -0.5
            if weight.ndim == 1 or weight.abs().max() > bound:
                return True
    return False


def _spread(logits: Tensor) -> float:
    """Return how much the differences between classes vary from image to image."""
    return float((logits - logits.mean(1, keepdim=True)).var(0).mean().sqrt())


@torch.no_grad()
def _check_range(classifier: Classifier, source: Source) -> None:
    batches = classifier.images(source)[spread_rows(len(source), SAMPLE)].batches()
    readable = [p for b in batches for i, p in enumerate(b.pixels) if i not in b.errors]
    if len(readable) < FEWEST_IMAGES:
        return
    images = torch.stack(readable).to(classifier.device)
    # The probe keeps similar images of a single class from looking like a fault of the model.
    logits = torch.cat([classifier(images), classifier(classifier.probe())])
    if not (spread := _spread(logits)) < FLAT_SPREAD or len(logits.argmax(1).unique()) > 2:
        return
    model = classifier.model
    mean, std = (images.new_tensor(v) for v in (model.mean or [0.0], model.std or [1.0]))
    ranges = [(mean / 255, std / 255), (images.new_zeros(1), images.new_tensor([1 / 255]))]
    ranges.append((images.mean().view(1), images.std().view(1)))
    for other_mean, other_std in ranges:
        wanted = (images - other_mean.view(-1, 1, 1)) / other_std.view(-1, 1, 1)
        other = classifier(wanted * std.view(-1, 1, 1) + mean.view(-1, 1, 1))
        if _spread(other) > max(LIVELY_SPREAD, LIVELIER * spread):
            options = (", ".join(f"{v:.6g}" for v in values) for values in (other_mean, other_std))
            raise ValueError(
                f"the model's logits hardly vary over these images (by {spread:.2g}), so it "
                "expects another input range. It is given (pixels - mean) / std, with pixels in "
                "[0, 1], and responds to mean {} and std {}. Give the values that it was trained "
                "with as mean= and std= (--mean, --std)".format(*options)
            )
