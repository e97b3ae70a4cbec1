"""Ways out of Caffe: a deploy net, ONNX, and plain PyTorch source."""
