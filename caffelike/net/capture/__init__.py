"""Capturing a pass once, so that later ones skip Python and autograd.

`passes` makes a net's pass a function of tensors, and `runs` does so for some of its layers. A
back end captures such a function: `tape`, `compiler` or `cuda_graph`. `check` tests the result.
"""
