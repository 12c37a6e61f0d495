"""Finding the logits in whatever a model returns."""

from collections.abc import Callable, Mapping
from itertools import permutations
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# "squashed" means probabilities from a final softmax or sigmoid, whose input we can read instead.
OutputForm = Literal["logits", "squashed", "probabilities"]

SUM_TOLERANCE, SIGMOID_TOLERANCE = 0.02, 1e-3


def _describe(value: Any) -> str:
    return f"tensor {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _is_scores(value: Any, count: int) -> bool:
    """Whether this is a float tensor with one row for each image, ignoring axes of length 1."""
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return False
    has_rows = value.shape[:1] == (count,) or (count == 1 and value.ndim < 2)
    return has_rows and sum(side > 1 for side in value.shape[1:]) <= 1


def _candidates(output: Any, count: int) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the tensors in a model's result that could be its scores, and all its parts."""
    named = output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    if named is not None:
        parts = {"logits": named}
    elif isinstance(output, Mapping):
        parts = dict(output)
    elif isinstance(output, tuple | list):
        parts = {f"item {index}": part for index, part in enumerate(output)}
    else:
        parts = {"output": output}
    found = [part.reshape(count, -1) for part in parts.values() if _is_scores(part, count)]
    # Prefer class scores to a loss or to a single number for each image.
    return [part for part in found if part.shape[1] > 1] or found, parts


def _are_probabilities_of(probabilities: Tensor, logits: Tensor) -> bool:
    if probabilities.shape != logits.shape:
        return False
    probabilities, logits = probabilities.float(), logits.float()
    are_sigmoids = torch.allclose(probabilities, logits.sigmoid(), atol=SIGMOID_TOLERANCE)
    if logits.shape[1] == 1:
        return are_sigmoids
    if probabilities.max() <= 0 and not are_sigmoids:
        probabilities = probabilities.exp()
    if probabilities.min() >= 0 and _sums_to_one(probabilities):
        # Only the winner is compared, since the softmax may have a temperature.
        winning = probabilities.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return torch.equal(winning, probabilities.amax(1))
    if are_sigmoids:
        raise multi_label_error(logits.shape[1])
    return False


def _sums_to_one(scores: Tensor) -> bool:
    return bool((scores.float().sum(1) - 1).abs().max() < SUM_TOLERANCE)


def scores_place(output: Any, count: int) -> int:
    """Decide which tensor in a model's result for `count` images holds its scores.

    If it returns logits together with their probabilities, the logits are chosen.
    """
    found, parts = _candidates(output, count)
    pairs = permutations(range(len(found)), 2)
    logits = {
        second for first, second in pairs if _are_probabilities_of(found[first], found[second])
    }
    if len(logits) > 1:
        # Probabilities and their logarithms rank the classes as the logits do.
        logits = {i for i in logits if not _are_probabilities_of(found[i], found[i])} or logits
    if len(found) != 1 and len(logits) != 1:
        returned = ", ".join(f"{name}: {_describe(part)}" for name, part in parts.items())
        raise ValueError(
            f"cannot tell which logits the model gives for {count} images; it returned {returned}. "
            "Wrap it in a module that returns one float tensor shaped (N, classes)"
        )
    return logits.pop() if logits else 0


def find_scores(output: Any, count: int, place: int) -> Tensor:
    """Return the (N, outputs) tensor that `scores_place` chose, from a result for any images."""
    found, _ = _candidates(output, count)
    return found[place if place < len(found) else scores_place(output, count)]


def multi_label_error(count: int) -> ValueError:
    return ValueError(
        f"the model gives {count} independent labels (sigmoids), but a guard protects one choice "
        "of class. Wrap it in a module that returns the logit of one label; or, if exactly one "
        "label is ever true, all the logits before the sigmoid"
    )


class SoftmaxRecorder(TorchFunctionMode):
    """Records the last softmax or sigmoid that runs.

    Probabilities round to 0 and 1, which destroys margins and gradients. The logits that went into
    the softmax are still exact.
    """

    def __init__(self) -> None:
        super().__init__()
        self.before = self.after = torch.empty(0)
        self.is_sigmoid = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        if name in {"softmax", "sigmoid"} and args:
            self.before, self.after, self.is_sigmoid = args[0], result, name == "sigmoid"
        return result


def output_form(scores: Tensor, recorder: SoftmaxRecorder, *, scripted: bool) -> OutputForm:
    """Decide from a model's scores whether it gives logits or probabilities."""
    if scores.min() < 0 or scores.max() > 1:
        return "logits"
    if torch.equal(recorder.after.flatten().to(scores), scores.flatten()):
        return "squashed"
    if scores.shape[1] == 1:
        # One logit in [0, 1] looks like a probability. It counts as one only if a sigmoid ran, or
        # if the model is scripted, which hides its operations.
        return "probabilities" if scripted or recorder.after.numel() == len(scores) else "logits"
    return "probabilities" if _sums_to_one(scores) else "logits"


def to_logits(scores: Tensor, form: OutputForm) -> Tensor:
    """Convert scores to float32 logits. A single output is taken as the second of two classes."""
    scores = scores.float()
    single = scores.shape[1] == 1
    if form == "probabilities":
        both = torch.cat([1 - scores, scores], 1) if single else scores
        return (both + torch.finfo(torch.float32).tiny).log()
    return torch.cat([torch.zeros_like(scores), scores], 1) if single else scores
