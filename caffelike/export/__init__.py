"""Ways out of Caffe: deploy nets, ONNX, and PyTorch source."""
