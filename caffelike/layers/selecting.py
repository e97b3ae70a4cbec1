"""Layers that pick values or items by what a blob holds."""

import math

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import MANY, Content, Layer, Reads, canonical_axis
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import BOOL, END, INT64, Length, Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.shaping import argmax, filtered, reindex


class ArgMax(Layer):
    chooses = True
    gradient_count = 0

    def top_shapes(self, shape: Shape) -> list[Shape]:
        param = self.param
        if param.HasField("axis"):
            axis = canonical_axis(param.axis, shape, "argmax_param.axis")
            choices, top = shape[axis], (*shape[:axis], param.top_k, *shape[axis + 1 :])
        else:
            require(shape, "it needs a batch axis")
            choices = math.prod(shape[1:])
            top = (shape[0], 1 + param.out_max_val, param.top_k) + (1,) * (len(shape) - 3)
        require(1 <= param.top_k <= choices, f"argmax_param.top_k must be from 1 to {choices}")
        return [top]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        axis = param.axis if param.HasField("axis") else None
        return Op(argmax, k=param.top_k, axis=axis, with_values=param.out_max_val)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        param = self.param
        if param.HasField("axis"):
            values, indices = _largest(g, x, param.axis, g.length(x, param.axis), param.top_k)
            return values if param.out_max_val else indices
        values, indices = _largest(g, g.op("Flatten", x), 1, g.count(x, 1), param.top_k)
        rows = g.op("Concat", indices, values, axis=1) if param.out_max_val else indices
        return g.reshape(rows, [g.length(x, 0), *self.top_shapes(x.shape)[0][1:]])


def _largest(g: Writer, x: Wire, axis: int, length: Length, count: int) -> tuple[Wire, Wire]:
    """Of equal values Caffe takes the last, and TopK the first."""
    if count == 1 and g.opset >= 12:
        indices = g.op("ArgMax", x, axis=axis, select_last_index=1)
        return g.reduce("ReduceMax", x, [axis]), g.cast(indices)
    flipped = g.op("Slice", x, [-1], [-END], [axis], [-1])
    values, from_end = g.ops("TopK", 2, flipped, [count], axis=axis)
    return values, g.cast(g.op("Sub", [length - 1], from_end))


class BatchReindex(Layer):
    bottom_count = (2, 2)
    reads = Reads(Content.VALUES, except_bottom=0)
    gradient_count = 1

    def top_shapes(self, items: Shape, indices: Shape) -> list[Shape]:
        require(len(indices) == 1 and any(items[:1]), "it takes a batch and one axis of indices")
        return [indices + items[1:]]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(reindex)

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(1, bottoms[0][0], "index", "items of the batch")

    def onnx(self, g: Writer, items: Wire, indices: Wire) -> Wire:
        return g.op("Gather", items, g.cast(indices, INT64))


class Filter(Layer):
    """Keeps the items at which the last bottom is not zero. At set-up, that counts as all."""

    bottom_count, top_count = (2, MANY), (1, MANY)
    varying_axis = 0

    def configure(self) -> None:
        require(
            len(self.spec.top) == len(self.spec.bottom) - 1,
            "give one top for each bottom but the last",
        )
        self.gradient_count = len(self.spec.top)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        *batches, flags = bottoms
        require(flags and math.prod(flags[1:]) == 1, "the last bottom needs one value per item")
        require(all(batch[:1] == flags[:1] for batch in batches), "the batch sizes differ")
        return batches

    def lower(self, *bottoms: Shape) -> Op:
        return Op(filtered)

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(len(bottoms) - 1, 2)

    def onnx(self, g: Writer, *bottoms: Wire) -> list[Wire]:
        kept = g.cast(g.reshape(bottoms[-1], [-1]), BOOL)
        return [g.op("Compress", batch, kept, axis=0) for batch in bottoms[:-1]]
