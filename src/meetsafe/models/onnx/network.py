"""An ONNX graph as a PyTorch module."""

from functools import cached_property
from typing import Any

import onnxruntime
import torch
from onnx import ModelProto, TensorProto, helper
from torch import Tensor, nn

from meetsafe.models.onnx.graph import Input
from meetsafe.support.feedback import first_line

# An exported guard calls the graph as a function of this domain.
DOMAIN = "meetsafe"
ONLY_FATAL_ERRORS = 4


class Runtime(nn.Module):
    """Runs a graph in ONNX Runtime, on the CPU. It gives no gradients."""

    def __init__(self, model: ModelProto, fed: Input) -> None:
        super().__init__()
        self.content, self.fed = model.SerializeToString(), fed

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = ONLY_FATAL_ERRORS
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would take the cores from PyTorch.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])

    def forward(self, inputs: Tensor) -> list[Tensor]:
        dtype = helper.tensor_dtype_to_np_dtype(self.fed.element_type)
        array = inputs.detach().cpu().numpy().astype(dtype, order="C")
        try:
            outputs = self.session.run(None, {self.fed.name: array})
        except Exception as error:  # ONNX Runtime's errors have no common base class.
            raise RuntimeError(first_line(error)) from error
        return [torch.from_numpy(output).float().to(inputs.device) for output in outputs]


def _listed(outputs: Tensor | list[Tensor]) -> list[Tensor]:
    return outputs if isinstance(outputs, list) else [outputs]


class OnnxNetwork(nn.Module):
    """Takes images shaped (N, C, H, W), and returns the graph's outputs by name.

    Attributes:
        runtime: The graph in ONNX Runtime.
        converted: The graph as PyTorch layers. If it is set, it is what runs.
        surrogate: A quantised graph as float layers. It gives the gradients, but not the values.
        onnx_digest: The fingerprint of the file's weights, however it is run.
        onnx_operators: The graph's operators, in order.
    """

    def __init__(self, model: ModelProto, fed: Input, digest: str, *, sigmoid: bool) -> None:
        super().__init__()
        self.fed, self.onnx_digest, self.sigmoid = fed, digest, sigmoid
        self.outputs = [output.name for output in model.graph.output]
        self.onnx_operators = [node.op_type for node in model.graph.node]
        self.runtime = Runtime(model, fed)
        self.converted: nn.Module | None = None
        self.surrogate: nn.Module | None = None
        self.output_shapes: list[tuple[int, ...]] = []

    def arranged(self, images: Tensor) -> Tensor:
        """Return the images as the graph takes them, but still as floats."""
        if self.fed.element_type == TensorProto.UINT8:
            # Gradients pass through the rounding unchanged.
            images = images.clamp(0, 255).round().detach() + (images - images.detach())
        if self.fed.axes == "NHWC":
            return images.permute(0, 2, 3, 1)
        return images.squeeze(1) if self.fed.axes == "NHW" else images

    def run(self, images: Tensor) -> list[Tensor]:
        """Return the graph's outputs, in order."""
        inputs = self.arranged(images)
        if torch.compiler.is_exporting():
            return self._placeholder(inputs)
        outputs = _listed((self.converted or self.runtime)(inputs))
        if self.surrogate is None or not inputs.requires_grad:
            return outputs
        pairs = zip(outputs, _listed(self.surrogate(inputs)), strict=True)
        return [exact + (smooth - smooth.detach()) for exact, smooth in pairs]

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.run(images)
        # The sigmoid runs where the classifier can see it, and so refuse a multi-label model.
        outputs = [output.sigmoid() for output in outputs] if self.sigmoid else outputs
        return dict(zip(self.outputs, outputs, strict=True))

    def _placeholder(self, inputs: Tensor) -> list[Tensor]:
        """Record a node that `embedding.with_graphs` replaces with the graph itself."""
        if any(layer._forward_hooks for layer in self.modules()):
            raise ValueError("it reads the inner layers of an ONNX model; use the default detector")
        if self.fed.shape[0] is not None or not self.output_shapes:
            raise ValueError("the ONNX model takes only one batch size; export it with a free one")
        outputs = torch.onnx.ops.symbolic_multi_out(
            f"{DOMAIN}::Graph{self.onnx_digest}",
            (inputs,),
            dtypes=[torch.float32] * len(self.outputs),
            shapes=[(inputs.shape[0], *shape) for shape in self.output_shapes],
            version=1,
        )
        return list(outputs)
