"""A graph made runnable: a torch.nn.Module, and its weights."""
