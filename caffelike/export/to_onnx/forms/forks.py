"""The forks' layers, but for those that deal in boxes."""

from typing import Any

from torch import Tensor

from caffelike.errors import require
from caffelike.export.fork_settings import is_frozen, resizes_by_factor
from caffelike.export.plan import measures_batches
from caffelike.export.to_onnx.forms.elementwise import dropout
from caffelike.export.to_onnx.forms.normalization import batch_norm, moments
from caffelike.export.to_onnx.forms.weighted import convolution
from caffelike.export.to_onnx.writer import END, INT64, ONNX_FORMS, Wire, Writer

ONNX_FORMS("ConvolutionDepthwise", "DepthwiseConvolution")(convolution)


@ONNX_FORMS("Permute")
def permute(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Transpose", x, perm=layer.order)


@ONNX_FORMS("Normalize")
def normalize(g: Writer, layer: Any, x: Wire) -> str:
    squares = g.op("Add", g.reduce("ReduceSumSquare", x, layer.axes), layer.param.eps)
    weight = layer.blobs()[0].reshape(-1, *[1] * (x.rank - 2))
    return g.op("Mul", g.op("Div", x, g.op("Sqrt", squares)), *g.weights(weight=weight))


@ONNX_FORMS("ReLU6")
def relu6(g: Writer, layer: Any, x: Wire) -> str:
    if slope := layer.param.negative_slope:
        return g.op("Add", g.op("Clip", x, 0, 6), g.affine(g.op("Min", x, 0), slope))
    return g.op("Clip", x, 0, 6)


@ONNX_FORMS("ShuffleChannel")
def shuffle_channel(g: Writer, layer: Any, x: Wire) -> str:
    groups = layer.param.group
    grouped = g.reshape(x, [g.length(x, 0), groups, g.length(x, 1) // groups, *g.lengths(x, 2)])
    shuffled = g.op("Transpose", grouped, perm=[0, 2, 1, *range(3, x.rank + 1)])
    return g.reshape(shuffled, g.lengths(x))


@ONNX_FORMS("Axpy")
def axpy(g: Writer, layer: Any, a: Wire, x: Wire, y: Wire) -> str:
    factors = a if a.rank == 4 else g.reshape(a, [*g.lengths(x, 0, 2), 1, 1])
    return g.op("Add", g.op("Mul", factors, x), y)


@ONNX_FORMS("Reorg")
def reorg(g: Writer, layer: Any, x: Wire) -> str:
    (items, channels, height, width), step = g.lengths(x), layer.param.stride
    spread = [items, channels // step**2, height * step, width * step]
    if layer.param.reverse:
        blocks = g.reshape(x, [items, step, step, spread[1], height, width])
        return g.reshape(g.op("Transpose", blocks, perm=[0, 3, 4, 1, 5, 2]), spread)
    blocks = g.reshape(x, [items, spread[1], height, step, width, step])
    gathered = [items, channels * step**2, height // step, width // step]
    return g.reshape(g.op("Transpose", blocks, perm=[0, 3, 5, 1, 2, 4]), gathered)


@ONNX_FORMS("ForkDropout")
def fork_dropout(g: Writer, layer: Any, x: Wire) -> str:
    require(
        not layer.param.sample_weights_test,
        "with sample_weights_test this Dropout is random, which an export cannot be",
    )
    return g.affine(dropout(g, layer, x), layer.kept)


@ONNX_FORMS("Upsample")
def upsample(g: Writer, layer: Any, values: Wire, mask: Wire) -> str:
    """MaxUnpool counts its indices over the whole batch, and few runtimes have it."""
    param, planes = layer.param, g.lengths(values, 0, 2)
    height = param.upsample_h or g.length(values, 2) * (param.scale_h or param.scale)
    width = param.upsample_w or g.length(values, 3) * (param.scale_w or param.scale)
    if not param.upsample_h:
        height, width = height + -param.pad_out_h, width + -param.pad_out_w
    zeros = g.op("ConstantOfShape", [*planes, height * width])
    places = g.cast(g.flatten(mask, 2), INT64)
    filled = g.op("ScatterElements", zeros, places, g.flatten(values, 2), axis=2)
    return g.reshape(filled, [*planes, height, width])


@ONNX_FORMS("Interp")
def interp(g: Writer, layer: Any, x: Wire, pattern: Wire | None = None) -> str:
    param, cut = layer.param, layer.param.pad_beg + layer.param.pad_end
    if pattern:
        sizes = g.lengths(pattern, 2)
    elif resizes_by_factor(param):
        sizes = [
            (n + (cut - 1)) // param.shrink_factor * param.zoom_factor + 1 for n in g.lengths(x, 2)
        ]
    else:
        sizes = [param.height, param.width]
    starts, stops = [-param.pad_beg] * 2, [param.pad_end or END] * 2
    return g.op(
        "Resize",
        g.op("Slice", x, starts, stops, [2, 3]) if cut else x,
        None,
        None,
        [*g.lengths(x, 0, 2), *sizes],
        mode="linear",
        coordinate_transformation_mode="align_corners",
    )


@ONNX_FORMS("GroupedBatchNorm")
def grouped_batch_norm(g: Writer, layer: Any, x: Wire) -> str:
    require(not measures_batches(layer), "stats_batch_size has no ONNX form without stored values")
    return batch_norm(g, layer, x)


@ONNX_FORMS("NVBatchNorm", "RunningBN")
def running_norm(g: Writer, layer: Any, x: Wire) -> str:
    blobs = {blob.name: t.flatten() for blob, t in zip(layer.declared, layer.blobs(), strict=True)}
    if layer.in_train_phase and not is_frozen(layer):
        return _by_batch(g, x.name, x.rank, blobs["weight"], blobs["bias"], layer.eps)
    weights = g.weights(**{name: blobs[name] for name in ("weight", "bias", "mean", "variance")})
    return g.op("BatchNormalization", x, *weights, epsilon=layer.eps)


@ONNX_FORMS("BN")
def segnet_norm(g: Writer, layer: Any, x: Wire) -> str:
    y = g.op("Unsqueeze", x, list(range(x.rank, 4))) if x.rank < 4 else x.name
    weight, bias = layer.blobs()
    if layer.param.bn_mode == layer.param.INFERENCE:
        return _scaled(g, y, 4, weight, bias)
    return _by_batch(g, y, 4, weight, bias, layer.eps)


def _by_batch(g: Writer, x: str, rank: int, weight: Tensor, bias: Tensor, eps: float) -> str:
    centred, variance = moments(g, x, [0, *range(2, rank)])
    y = g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, eps)))
    return _scaled(g, y, rank, weight, bias)


def _scaled(g: Writer, x: str, rank: int, weight: Tensor, bias: Tensor) -> str:
    shape = (-1, *[1] * (rank - 2))
    factors, shifts = g.weights(weight=weight.reshape(shape), bias=bias.reshape(shape))
    return g.op("Add", g.op("Mul", x, factors), shifts)
