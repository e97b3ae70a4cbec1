"""Convolutions, dense layers and tables, with the layers that are folded into them."""

import math
from typing import Any

import torch
from torch import Tensor

from caffelike.export.plan import Operation, measures_batches, scales_channels, statistics_of
from caffelike.export.to_onnx.writer import INT64, ONNX_FORMS, Wire, Writer
from caffelike.layers.base import Layer
from caffelike.layers.convolution import Filtering
from caffelike.layers.dense import InnerProduct
from caffelike.layers.normalization import BatchNorm


def folds_into(operation: Operation, layer: Layer) -> bool:
    """Whether `layer` is a fixed map of each channel that the operation's weights can take in."""
    first, shape = operation.step.layer, operation.tops[0].shape
    return (
        isinstance(first, Filtering | InnerProduct)
        and first.param.axis % len(operation.bottoms[0].shape) == 1
        and (
            scales_channels(layer, shape)
            or (isinstance(layer, BatchNorm) and not measures_batches(layer))
        )
    )


def _folded(g: Writer, layer: Any) -> tuple[Tensor | None, Tensor | None]:
    """The factor for each output's weights, if any, and the bias."""
    bias: Tensor | None = layer.blobs()[1].detach() if layer.param.bias_term else None
    if not g.absorbed:
        return None, bias
    factor = torch.ones(layer.param.num_output, dtype=torch.float64)
    shift = torch.zeros_like(factor) if bias is None else bias.double()
    for step in g.absorbed:
        if isinstance(step.layer, BatchNorm):
            mean, variance = statistics_of(step.layer)
            shift, scale = shift - mean, (variance.double() + step.layer.param.eps).rsqrt()
            added = []
        else:
            scale, *added = step.layer.blobs()
        factor, shift = factor * scale, sum(added, shift * scale)
    return factor.float(), shift.float()


@ONNX_FORMS("Convolution", "Deconvolution")
def convolution(g: Writer, layer: Any, *bottoms: Wire) -> list[str]:
    weight, groups = layer.blobs()[0], layer.param.group
    transposed = layer.spec.type == "Deconvolution"
    factor, bias = _folded(g, layer)
    if factor is not None:
        # A deconvolution's outputs lie along the second axis, within each group.
        grouped = weight.reshape(groups, -1, weight.shape[1], math.prod(layer.kernel))
        factor = (
            factor.reshape(groups, 1, -1, 1) if transposed else factor.reshape(groups, -1, 1, 1)
        )
        weight = (grouped * factor).reshape(weight.shape)
    kind = "ConvTranspose" if transposed else "Conv"
    return [_slide(g, layer, x, kind, weight, bias, groups) for x in bottoms]


@ONNX_FORMS("Im2col")
def im2col(g: Writer, layer: Any, x: Wire) -> str:
    """A convolution whose filters each pick one place of the window."""
    picks = torch.eye(math.prod(layer.kernel)).repeat(layer.channels, 1)
    weight = picks.reshape(-1, 1, *layer.kernel)
    return _slide(g, layer, x, "Conv", weight, None, layer.channels)


def _slide(
    g: Writer, layer: Any, x: Wire, kind: str, weight: Tensor, bias: Tensor | None, groups: int
) -> str:
    """ONNX takes one batch axis, and at least one spatial axis."""
    axis, spatial = layer.axis, len(layer.kernel)
    y = x.name
    if axis != 1 or not spatial:
        y = g.reshape(x, [g.count(x, 0, axis), *g.lengths(x, axis), *[1] * (not spatial)])
    overhang = layer.overhang[::-2] if kind == "Conv" else [0] * spatial
    y = g.op(
        kind,
        y,
        *g.weights(weight=weight if spatial else weight[..., None], bias=bias),
        kernel_shape=layer.kernel or [1],
        strides=layer.stride or [1],
        dilations=layer.dilation or [1],
        pads=[*layer.pad, *map(sum, zip(layer.pad, overhang, strict=True))] or [0, 0],
        group=groups,
    )
    if axis == 1 and spatial:
        return y
    result = Wire(y, ("?", layer.top_channels(), *"?" * spatial))
    return g.reshape(y, [*g.lengths(x, 0, axis), *g.lengths(result, 1)])


@ONNX_FORMS("InnerProduct")
def inner_product(g: Writer, layer: Any, x: Wire) -> str:
    weight, turned = layer.blobs()[0], layer.param.transpose
    factor, bias = _folded(g, layer)
    if factor is not None:
        weight = weight * (factor if turned else factor[:, None])
    axis = layer.param.axis % x.rank
    rows = g.flatten(x, 1) if axis == 1 else g.op("Flatten", x, axis=axis)
    y = g.op("Gemm", rows, *g.weights(weight=weight, bias=bias), transB=int(not turned))
    return y if axis == 1 else g.reshape(y, [*g.lengths(x, 0, axis), layer.param.num_output])


@ONNX_FORMS("Embed")
def embed(g: Writer, layer: Any, indices: Wire) -> str:
    weight, *bias = layer.blobs()
    rows = g.op("Gather", *g.weights(weight=weight), g.cast(indices, INT64))
    return g.op("Add", rows, *g.weights(bias=bias[0])) if bias else rows


@ONNX_FORMS("Parameter")
def parameter(g: Writer, layer: Any) -> str:
    return g.op("Identity", *g.weights(weight=layer.blobs()[0]))
