"""Turning an ONNX graph into PyTorch layers, with onnx2pytorch."""

import copy

import numpy as np
import onnx_ir
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from onnx_ir.passes.common import IdentityEliminationPass, LiftConstantsToInitializersPass
from torch import nn

from meetsafe.models.onnx.graph import FLOATS, constants_of, remove_unused


def converted(model: ModelProto) -> nn.Module:
    """Return the graph as float32 layers, since in float16 they are slow and gradients underflow.

    Quantised activations are not rounded. The converter is not always right either, so the caller
    must check the result.
    """
    from onnx2pytorch import ConvertModel

    model = copy.deepcopy(model)
    _dequantise(model.graph)
    model = _tidied(model)
    layers: nn.Module = ConvertModel(model).float().eval()
    # The layers keep the graph for its nodes, and have their own copies of its weights.
    del model.graph.initializer[:]
    return layers


def _dequantise(graph: GraphProto) -> None:
    """Make quantised weights floats, and replace each rounding with a clip to the same range."""
    constants = constants_of(graph)
    rounding = {node.output[0]: node for node in graph.node if node.op_type == "QuantizeLinear"}

    def add(name: str, values: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    for node in graph.node:
        if node.op_type != "DequantizeLinear" or not constants.keys() >= set(node.input[1:]):
            continue
        source, result = node.input[0], node.output[0]
        scale, *given = (numpy_helper.to_array(constants[name]) for name in node.input[1:])
        zero = given[0] if given else np.zeros(scale.shape, np.uint8)
        if source in constants:
            levels = numpy_helper.to_array(constants[source]).astype(np.float32)
            axis = next((each.i for each in node.attribute if each.name == "axis"), 1)
            shape = [-1 if i == axis % levels.ndim else 1 for i in range(levels.ndim)]
            shape = shape if scale.size > 1 else []
            weights = (levels - zero.astype(np.float32).reshape(shape)) * scale.reshape(shape)
            node.CopyFrom(helper.make_node("Identity", [add(f"{result}.float", weights)], [result]))
        elif source in rounding:
            # The clip matters, because a ReLU is often left to the lower end of the range.
            ends = np.array([np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max])
            low, high = (ends - zero.item()) * scale.item()
            bounds = add(f"{result}.low", low), add(f"{result}.high", high)
            node.CopyFrom(helper.make_node("Clip", [rounding[source].input[0], *bounds], [result]))
    remove_unused(graph)


def _tidied(model: ModelProto) -> ModelProto:
    """Return the same function in the form that the converter expects."""
    editable = onnx_ir.from_proto(model)
    # The converter finds a layer's weights only if the layer reads them directly.
    LiftConstantsToInitializersPass(size_limit=0)(editable)
    IdentityEliminationPass()(editable)
    for node in editable.graph.all_nodes():
        attributes = node.attributes
        if node.op_type == "Cast" and attributes.get_int("to") in FLOATS:
            attributes.add(onnx_ir.AttrInt64("to", TensorProto.FLOAT))
        if attributes.get_int("training_mode") == 0:
            del attributes["training_mode"]
        # Layers are named after their outputs, and a dot in a name would mean a submodule.
        for output in node.outputs:
            output.name = output.name and output.name.replace(".", "_")
    return onnx_ir.to_proto(editable)
