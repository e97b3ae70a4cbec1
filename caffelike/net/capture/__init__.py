"""Capturing a pass once, so that later ones skip Python and autograd.

`purity` finds out whether a net can be captured, and `passes` makes its pass a function of
tensors. A back end captures that function: `tape`, `compiler` or `cuda_graph`.
"""
