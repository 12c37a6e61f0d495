"""Reading an ONNX classifier's graph, and editing it so that it gives logits for any batch."""

import ast
import copy
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from meetsafe.models.class_names import real_names
from meetsafe.support.feedback import first_line

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
CHANNEL_COUNTS = (1, 3, 4)
# These operators change only the form of the scores that pass through them.
PASSING = {"Identity", "Cast", "Flatten", "Reshape", "Squeeze", "ZipMap"}
PASSING |= {"QuantizeLinear", "DequantizeLinear"}
SQUASHING = {"Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
NAME_KEYS = ("class_names", "names", "labels", "label_names", "classes", "id2label")


@dataclass(frozen=True)
class Input:
    """A graph's input.

    Attributes:
        name: Its name in the graph.
        element_type: Its ONNX type.
        axes: The order of its axes: "NCHW", "NHWC" or "NHW".
        shape: Its batch size, channels, height and width, with None for each that is free.
    """

    name: str
    element_type: int
    axes: str
    shape: tuple[int | None, ...]


def read_model(path: Path) -> ModelProto:
    """Read the file together with its external data."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:  # Protobuf has its own kinds.
        raise ValueError(f"cut short, or not an ONNX model: {first_line(error)}") from error
    if not model.graph.node:
        raise ValueError("empty, or not an ONNX model")
    if any(entry.key == "alarm_rate" for entry in model.metadata_props):
        raise ValueError("this is an exported guard; give the classifier that it was fitted to")
    try:
        # The library refuses a data file that lies outside this folder.
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ValueError(
            f"its external data file must be whole, and in the same folder: {first_line(error)}"
        ) from error
    weights = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    if weights >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError("its weights are past the limit of 2 GB; give the PyTorch model instead")
    return model


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the graph's nodes, including those inside its branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def constants_of(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the graph's weights and other constant tensors, by name."""
    nodes = (node for node in graph.node if node.op_type == "Constant")
    inline = {n.output[0]: each.t for n in nodes for each in n.attribute if each.name == "value"}
    return inline | {tensor.name: tensor for tensor in graph.initializer}


def weights_digest(graph: GraphProto) -> str:
    """Return a hash of the weights that ignores their names and where they were stored."""
    numeric = (
        each for each in constants_of(graph).values() if each.data_type != TensorProto.STRING
    )
    digests = {hashlib.sha256(numpy_helper.to_array(each).tobytes()).digest() for each in numeric}
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def image_input(graph: GraphProto) -> Input:
    """Describe the graph's input. Raise ValueError unless it is one batch of images."""
    # Old files list their weights among their inputs.
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    sides: list[int | None] = []
    if len(inputs) == 1:
        tensor = inputs[0].type.tensor_type
        sides = [side.dim_value if side.dim_value > 0 else None for side in tensor.shape.dim]
    if len(sides) not in {3, 4} or tensor.elem_type not in (*FLOATS, TensorProto.UINT8):
        found = ", ".join(map(helper.printable_value_info, inputs)) or "none"
        raise ValueError(
            "expected one float or uint8 input shaped (N, C, H, W), (N, H, W, C) or (N, H, W), "
            f"but found {found}; export the model with such an input"
        )
    is_last = sides[-1] in CHANNEL_COUNTS and sides[1] not in CHANNEL_COUNTS
    axes = "NHW" if len(sides) == 3 else "NHWC" if is_last else "NCHW"
    lengths = dict(zip(axes, sides, strict=True))
    return Input(inputs[0].name, tensor.elem_type, axes, tuple(lengths.get(a, 1) for a in "NCHW"))


def expose_logits(graph: GraphProto) -> bool:
    """Make the input of a final softmax or sigmoid the only output, or else keep the float outputs.

    Probabilities round to 0 and 1, which destroys margins and gradients.

    Returns:
        Whether a sigmoid was removed.
    """
    producers = {name: node for node in graph.node for name in node.output}
    squashing = {}
    for output in graph.output:
        node = producers.get(output.name)
        for _ in graph.node:  # The count is bounded, since a damaged graph may have a cycle.
            if node is None or node.op_type not in PASSING or not node.input:
                break
            node = producers.get(node.input[0])
        if node is not None and node.op_type in SQUASHING:
            squashing[node.input[0]] = node
    if len(squashing) != 1:
        floats = [each for each in graph.output if each.type.tensor_type.elem_type in FLOATS]
        if not floats:
            raise ValueError("it has no float output; export it with its logits or probabilities")
        _keep_outputs(graph, floats)
        return False
    ((logits, last),) = squashing.items()
    if last.op_type.startswith("QLinear"):
        logits += ".dequantised"
        graph.node.append(helper.make_node("DequantizeLinear", last.input[:3], [logits]))
    graph.node.append(helper.make_node("Cast", [logits], [f"{logits}.float"], to=TensorProto.FLOAT))
    is_sigmoid: bool = last.op_type.endswith("Sigmoid")
    output = helper.make_tensor_value_info(f"{logits}.float", TensorProto.FLOAT, None)
    _keep_outputs(graph, [output])
    return is_sigmoid


def _keep_outputs(graph: GraphProto, outputs: list[onnx.ValueInfoProto]) -> None:
    outputs = copy.deepcopy(outputs)
    del graph.output[:]
    graph.output.extend(outputs)
    remove_unused(graph)


def remove_unused(graph: GraphProto) -> None:
    """Remove the nodes and weights on which no output depends."""
    while True:
        read = {name for node in all_nodes(graph) for name in node.input}
        read |= {each.name for each in (*graph.output, *graph.input)}
        unused = [i for i, node in enumerate(graph.node) if read.isdisjoint(node.output)]
        if not unused:
            break
        for index in reversed(unused):
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]


def with_free_batch(model: ModelProto, fed: Input) -> ModelProto:
    """Return a copy without the fixed batch size. The caller must check that it still works."""
    model = copy.deepcopy(model)
    graph, constants = model.graph, constants_of(model.graph)
    del graph.value_info[:]
    for output in graph.output:
        output.type.tensor_type.ClearField("shape")
    declared = next(each for each in graph.input if each.name == fed.name)
    declared.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in graph.node:
        if node.op_type == "Reshape" and len(node.input) == 2 and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).copy()
            if len(shape) and shape[0] == fed.shape[0] and node.input[0] not in constants:
                # A zero copies the input's length, unless the `allowzero` attribute is set.
                shape[0], node.input[1] = 0, f"{node.output[0]}.shape"
                graph.initializer.append(numpy_helper.from_array(shape, node.input[1]))
                del node.attribute[:]
    remove_unused(graph)
    return model


def class_names(model: ModelProto) -> list[str] | None:
    """Return the names in the metadata: a list, a mapping from indices, or separated text."""
    metadata = {entry.key.lower(): entry.value.strip() for entry in model.metadata_props}
    text = next((metadata[key] for key in NAME_KEYS if key in metadata), "")
    if not text.startswith(("[", "{")):
        return real_names([name.strip() for name in re.split("\n" if "\n" in text else ",", text)])
    try:
        # This reads JSON, and also the Python literals that Ultralytics writes. It runs nothing.
        return real_names(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
