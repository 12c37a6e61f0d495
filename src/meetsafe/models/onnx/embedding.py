"""Putting the graphs of ONNX classifiers into an exported guard."""

from collections.abc import Iterable

import onnx
from onnx import ModelProto, TensorProto, helper, inliner, version_converter
from torch import nn

from meetsafe.models.onnx.network import DOMAIN, OnnxNetwork


def with_graphs(exported: ModelProto, modules: Iterable[nn.Module]) -> ModelProto:
    """Replace the placeholder nodes of the ONNX networks among `modules` with their own graphs."""
    networks = {each.onnx_digest: each for each in modules if isinstance(each, OnnxNetwork)}
    if not networks:
        return exported
    graphs = {each: onnx.load_from_string(each.runtime.content) for each in networks.values()}
    # All parts of a file must use one version of the operators.
    version = max(map(_version, [exported, *graphs.values()]))
    exported = _upgraded(exported, version)
    for network, graph in graphs.items():
        function = _as_function(_upgraded(graph, version), network)
        exported.functions.extend([function])
        known = {each.domain for each in exported.opset_import}
        exported.opset_import.extend(o for o in function.opset_import if o.domain not in known)
    exported = inliner.inline_local_functions(exported)
    kept = [each for each in exported.opset_import if each.domain != DOMAIN]
    del exported.opset_import[:]
    exported.opset_import.extend(kept)
    return exported


def _version(model: ModelProto) -> int:
    return max(int(each.version) for each in model.opset_import if each.domain in {"", "ai.onnx"})


def _upgraded(model: ModelProto, to: int) -> ModelProto:
    return model if _version(model) == to else version_converter.convert_version(model, to)


def _as_function(model: ModelProto, network: OnnxNetwork) -> onnx.FunctionProto:
    """Return the graph as a function from float32 to float32."""
    graph, fed = model.graph, network.fed
    floats = {f"{name}.returned": name for name in network.outputs}
    nodes = [
        *(helper.make_node("Constant", [], [each.name], value=each) for each in graph.initializer),
        helper.make_node("Cast", [f"{fed.name}.given"], [fed.name], to=fed.element_type),
        *graph.node,
        *(helper.make_node("Cast", [o], [n], to=TensorProto.FLOAT) for n, o in floats.items()),
    ]
    name = f"Graph{network.onnx_digest}"
    return helper.make_function(
        DOMAIN, name, [f"{fed.name}.given"], list(floats), nodes, model.opset_import
    )
