"""Layers that rearrange or pick values."""

from itertools import pairwise
from typing import Any

from caffelike.export.to_onnx.writer import BOOL, END, INT64, ONNX_FORMS, Length, Wire, Writer


@ONNX_FORMS("Flatten")
def flatten(g: Writer, layer: Any, x: Wire) -> str:
    start, stop = layer.param.axis % x.rank, layer.param.end_axis % x.rank + 1
    if (start, stop) == (1, x.rank):
        return g.op("Flatten", x)
    return g.reshape(x, [*g.lengths(x, 0, start), g.count(x, start, stop), *g.lengths(x, stop)])


@ONNX_FORMS("Reshape")
def reshape(g: Writer, layer: Any, x: Wire) -> str:
    """In both languages, 0 copies the length of the axis in the same place."""
    param = layer.param
    start = param.axis if param.axis >= 0 else x.rank + param.axis + 1
    stop = x.rank if param.num_axes == -1 else start + param.num_axes
    lengths: list[Length] = [*[0] * start, *layer.dims, *g.lengths(x, stop)]
    for axis, dim in enumerate(x.dims[: len(lengths)]):
        if lengths[axis] == 0 and isinstance(dim, int):
            lengths[axis] = dim
    return g.reshape(x, lengths)


@ONNX_FORMS("Concat")
def concat(g: Writer, layer: Any, *bottoms: Wire) -> str:
    return g.op("Concat", *bottoms, axis=layer.axis)


@ONNX_FORMS("Slice")
def slices(g: Writer, layer: Any, x: Wire) -> list[str]:
    count, length = len(layer.lengths), g.length(x, layer.axis)
    if isinstance(length, int):
        return g.ops("Split", count, x, layer.lengths, axis=layer.axis)
    points = layer.param.slice_point or [length // count * part for part in range(1, count)]
    bounds = pairwise([0, *points, END])
    return [g.op("Slice", x, [start], [stop], [layer.axis]) for start, stop in bounds]


@ONNX_FORMS("Crop")
def crop(g: Writer, layer: Any, x: Wire, pattern: Wire) -> str:
    axes = list(range(x.rank)[layer.param.axis :])
    starts = [layer.window[axis].start for axis in axes]
    stops = [g.length(pattern, axis) + start for axis, start in zip(axes, starts, strict=True)]
    return g.op("Slice", x, starts, stops, axes)


@ONNX_FORMS("Tile")
def tile(g: Writer, layer: Any, x: Wire) -> str:
    return g.op("Tile", x, layer.repeats)


@ONNX_FORMS("ArgMax")
def argmax(g: Writer, layer: Any, x: Wire) -> str:
    param = layer.param
    if param.HasField("axis"):
        values, indices = _largest(g, x.name, param.axis, g.length(x, param.axis), param.top_k)
        return values if param.out_max_val else indices
    values, indices = _largest(g, g.op("Flatten", x), 1, g.count(x, 1), param.top_k)
    rows = g.op("Concat", indices, values, axis=1) if param.out_max_val else indices
    return g.reshape(rows, [g.length(x, 0), *layer.shape[1:]])


def _largest(g: Writer, x: str, axis: int, length: Length, count: int) -> tuple[str, str]:
    """Of equal values Caffe takes the last, and TopK the first."""
    if count == 1:
        indices = g.op("ArgMax", x, axis=axis, select_last_index=1)
        return g.reduce("ReduceMax", x, [axis]), g.cast(indices)
    flipped = g.op("Slice", x, [-1], [-END], [axis], [-1])
    values, from_end = g.ops("TopK", 2, flipped, [count], axis=axis)
    return values, g.cast(g.op("Sub", [length - 1], from_end))


@ONNX_FORMS("BatchReindex")
def batch_reindex(g: Writer, layer: Any, items: Wire, indices: Wire) -> str:
    return g.op("Gather", items, g.cast(indices, INT64))


@ONNX_FORMS("Filter")
def filtered(g: Writer, layer: Any, *bottoms: Wire) -> list[str]:
    kept = g.cast(g.reshape(bottoms[-1], [-1]), BOOL)
    return [g.op("Compress", batch, kept, axis=0) for batch in bottoms[:-1]]
