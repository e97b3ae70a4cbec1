"""The ONNX form of each layer type, by family."""
