"""Opening an ONNX classifier, with gradients if it can be converted to PyTorch."""

import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
import torch
from onnx import ModelProto, TensorProto, inliner
from torch import Tensor
from torch.nn import functional as F

from meetsafe.data.geometry import Geometry
from meetsafe.models.model import ANY_BATCH, Model
from meetsafe.models.onnx import graph as graphs
from meetsafe.models.onnx.conversion import converted
from meetsafe.models.onnx.network import OnnxNetwork
from meetsafe.ops.closeness import agree
from meetsafe.ops.gradients import gradient_of
from meetsafe.support.feedback import first_line
from meetsafe.support.randomness import seeded

# As shares of the largest logit.
TOLERANCE, HALF_TOLERANCE, QUANTISED_TOLERANCE = 1e-3, 2e-2, 0.25
# The lowest value and the span of the usual inputs: plain pixels, normalised pixels, and bytes.
RANGES = ((0, 1), (-2, 4), (0, 255))
# If the file leaves its image size free, it is compared at the first of these that it takes.
USUAL_SIDES = (224, 384, 256, 299, 32, 28, 64, 96, 128, 160, 192, 512)


def from_onnx(path: Path) -> Model:
    """Open an ONNX file. It runs as PyTorch layers if they agree with ONNX Runtime."""
    try:
        return _opened(graphs.read_model(path), str(path.resolve()))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _opened(model: ModelProto, name: str) -> Model:
    fed, digest = graphs.image_input(model.graph), graphs.weights_digest(model.graph)
    if model.functions:
        model = inliner.inline_local_functions(model)
    sigmoid = graphs.expose_logits(model.graph)
    operators = {node.op_type for node in graphs.all_nodes(model.graph)}
    # One scale serves the whole batch, so an image's answer would depend on the others.
    if runs_alone := any(operator.startswith("DynamicQuantize") for operator in operators):
        fed = replace(fed, shape=(fed.shape[0] or 1, *fed.shape[1:]))
    network = OnnxNetwork(model, fed, digest, sigmoid=sigmoid)
    probe, expected = _probed(network)
    tolerance = HALF_TOLERANCE if _has_float16(model) else TOLERANCE
    if fed.shape[0] and not runs_alone:
        freed, free = graphs.with_free_batch(model, fed), replace(fed, shape=(None, *fed.shape[1:]))
        candidate = OnnxNetwork(freed, free, digest, sigmoid=sigmoid)
        with suppress(RuntimeError):
            if _same(_outputs(candidate, probe), expected, tolerance):
                model, network = freed, candidate
    network.output_shapes = [tuple(output.shape[1:]) for output in expected]
    if runs_alone or any(name.startswith(("QLinear", "QGemm")) for name in operators):
        reason = "it is quantised in a form other than QDQ"
    else:
        reason = _convert(network, model, probe, expected, tolerance)
    (batch, channels, height, width), is_bytes = network.fed.shape, _takes_bytes(network)
    return Model(
        network.eval(),
        name,
        Geometry(channels, height, width) if channels and height and width else None,
        mean=(0.0,) if is_bytes else None,
        std=(1 / 255,) if is_bytes else None,
        class_names=graphs.class_names(model),
        batch_limits=(batch or 1, batch or ANY_BATCH),
        no_gradients=reason and f"the ONNX model runs in ONNX Runtime because {reason}",
    )


def _takes_bytes(network: OnnxNetwork) -> bool:
    return bool(network.fed.element_type == TensorProto.UINT8)


def _has_float16(model: ModelProto) -> bool:
    return any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)


def _probed(network: OnnxNetwork) -> tuple[Tensor, list[Tensor]]:
    """Return a few images in each usual range, and ONNX Runtime's outputs for them."""
    batch, channels, height, width = network.fed.shape
    count = batch if batch and batch > 1 else len(RANGES)
    ranges = torch.tensor(RANGES[-1:] if _takes_bytes(network) else RANGES)
    lowest, span = ranges[torch.arange(count) % len(ranges)].T[..., None, None, None]
    shapes = ((channels or c, height or s, width or s) for c in (3, 1) for s in USUAL_SIDES)
    failures, generator = [], torch.Generator().manual_seed(0)
    for depth, *size in dict.fromkeys(shapes):
        smooth = F.interpolate(torch.rand(count, depth, 5, 5, generator=generator), size)
        probe = lowest + span * smooth.lerp(torch.rand(smooth.shape, generator=generator), 0.2)
        try:
            return probe, _outputs(network, probe)
        except RuntimeError as error:
            failures.append(error)
    raise ValueError(f"ONNX Runtime cannot run it: {failures[0]}")


def _outputs(network: OnnxNetwork, probe: Tensor) -> list[Tensor]:
    batches = [network.run(part) for part in probe.split(network.fed.shape[0] or len(probe))]
    return [torch.cat(torch.atleast_1d(list(parts))) for parts in zip(*batches, strict=True)]


def _same(found: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    if [each.shape for each in found] != [each.shape for each in expected]:
        return False
    rows = [pair for both in zip(expected, found, strict=True) for pair in zip(*both, strict=True)]
    # An image in a range that the model was not made for may overflow.
    rows = [(theirs, ours) for theirs, ours in rows if theirs.isfinite().all()]
    return bool(rows) and all(b.isfinite().all() and agree(a, b, tolerance) for a, b in rows)


def _convert(
    network: OnnxNetwork, model: ModelProto, probe: Tensor, expected: list[Tensor], tolerance: float
) -> str:
    """Give the network PyTorch layers that answer alike, or else return why it gets none."""
    for node in graphs.all_nodes(model.graph):
        # The converter would call whichever function of `torch` has an unknown operator's name.
        if node.domain not in {"", "ai.onnx"} or not onnx.defs.has(node.op_type):
            return f"its operator {node.op_type} is not a standard one"
    is_rounded = "QuantizeLinear" in network.onnx_operators
    # Two of the converter's layers index with a list, at which PyTorch warns.
    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module=".*onnx2pytorch")
    try:
        with warnings.catch_warnings(action="ignore"), seeded(0), torch.enable_grad():
            network.converted = converted(model)
            leaf = probe.clone().requires_grad_()
            found = _outputs(network, leaf)
            gradient = gradient_of(torch.cat([each.flatten() for each in found]).square(), leaf)
    except Exception as error:  # The converter raises many kinds for what it does not support.
        reason = f"onnx2pytorch cannot convert it ({first_line(error)})"
    else:
        reason = "" if gradient.any() else "one of its operators blocks gradients"
        if is_rounded:
            is_alike = all(
                agree(*pair, QUANTISED_TOLERANCE) for pair in zip(expected, found, strict=True)
            )
        else:
            is_alike = _same(found, expected, tolerance)
        if not is_alike:
            reason = "onnx2pytorch's conversion of it gives other logits"
    if reason:
        network.converted = None
    elif is_rounded:
        network.surrogate, network.converted = network.converted, None
    else:
        del network.runtime.session  # It holds another copy of the weights.
    return reason
