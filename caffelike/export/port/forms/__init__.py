"""The PyTorch source of each layer type, by family."""
