"""ONNX classifiers. The modules of this package need the `onnx` extra."""
