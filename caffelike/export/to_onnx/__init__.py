"""A deploy net as an ONNX model."""
