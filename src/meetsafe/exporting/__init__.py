"""A guard as one ONNX graph. It needs the `onnx` extra."""
