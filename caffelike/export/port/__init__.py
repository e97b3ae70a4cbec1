"""A net as plain PyTorch source."""
