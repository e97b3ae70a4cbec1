"""BatchNorm, MVN and LRN."""

from collections.abc import Sequence
from typing import Any

import torch

from caffelike.export.plan import measures_batches, statistics_of
from caffelike.export.to_onnx.writer import ONNX_FORMS, Wire, Writer


@ONNX_FORMS("BatchNorm")
def batch_norm(g: Writer, layer: Any, x: Wire) -> str:
    if x.rank < 2:
        column = Wire(g.reshape(x, [-1, 1]), (*(x.dims or (1,)), 1))
        return g.reshape(batch_norm(g, layer, column), g.lengths(x))
    learned = [blob for step in g.absorbed for blob in step.layer.blobs()]
    scale, bias = (
        learned + [torch.ones(layer.channels), torch.zeros(layer.channels)][len(learned) :]
    )
    if not measures_batches(layer):
        mean, variance = statistics_of(layer)
        weights = g.weights(scale=scale, bias=bias, mean=mean, variance=variance)
        return g.op("BatchNormalization", x, *weights, epsilon=layer.param.eps)
    centred, spread = moments(g, x.name, [0, *range(2, x.rank)])
    y = g.op("Div", centred, g.op("Sqrt", g.op("Add", spread, layer.param.eps)))
    for kind, blob in zip(("Mul", "Add"), learned, strict=False):
        y = g.op(kind, y, blob.reshape(-1, *[1] * (x.rank - 2)))
    return y


@ONNX_FORMS("MVN")
def mvn(g: Writer, layer: Any, x: Wire) -> str:
    y = g.op("Unsqueeze", x, list(range(x.rank, 4))) if x.rank < 4 else x.name
    centred, variance = moments(g, y, (1, 2, 3) if layer.param.across_channels else (2, 3))
    if not layer.param.normalize_variance:
        return centred
    return g.op("Div", centred, g.op("Add", g.op("Sqrt", variance), layer.param.eps))


def moments(g: Writer, x: str, axes: Sequence[int]) -> tuple[str, str]:
    """The centred values, and their variance."""
    centred = g.op("Sub", x, g.reduce("ReduceMean", x, axes))
    return centred, g.reduce("ReduceMean", g.op("Mul", centred, centred), axes)


@ONNX_FORMS("LRN")
def lrn(g: Writer, layer: Any, x: Wire) -> str:
    param, size = layer.param, layer.param.local_size
    if layer.across and min(param.alpha, param.beta) > 0:  # Runtimes refuse the rest.
        return g.op("LRN", x, size=size, alpha=param.alpha, beta=param.beta, bias=param.k)
    window = [size, 1, 1] if layer.across else [size, size]
    squares = g.op("Mul", x, x)
    means = g.op(
        "AveragePool",
        g.op("Unsqueeze", squares, [1]) if layer.across else squares,
        kernel_shape=window,
        pads=[length // 2 for length in window] * 2,
        count_include_pad=1,
    )
    means = g.op("Squeeze", means, [1]) if layer.across else means
    base = g.affine(means, param.alpha, param.k if layer.across else 1)
    return g.op("Mul", x, g.op("Pow", base, -param.beta))
