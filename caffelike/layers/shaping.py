"""Layers that give a blob's values another shape, or pick some of them."""

import math
import operator
from typing import Any

from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import MANY, Content, Layer, Reads, canonical_axis
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import BOOL, END, INT64, Length, Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.shaping import argmax, crop_like, filtered, reindex, reshape


class Flatten(Layer):
    modules_read = (nn.Flatten,)
    shares_memory = True

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {"axis": module.start_dim, "end_axis": module.end_dim}

    def top_shapes(self, shape: Shape) -> list[Shape]:
        start = canonical_axis(self.param.axis, shape, "flatten_param.axis")
        end = canonical_axis(self.param.end_axis, shape, "flatten_param.end_axis") + 1
        require(start <= end, "flatten_param.end_axis lies before axis")
        return [(*shape[:start], math.prod(shape[start:end]), *shape[end:])]

    def lower(self, *bottoms: Shape) -> Op:
        start, end = self.param.axis, self.param.end_axis
        if start % len(bottoms[0]) > end % len(bottoms[0]):  # No axis at all becomes one.
            return Op(Tensor.unsqueeze, start % len(bottoms[0]))
        return Op(Tensor.flatten, start) if end == -1 else Op(Tensor.flatten, start, end)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        start, stop = self.param.axis % x.rank, self.param.end_axis % x.rank + 1
        if (start, stop) == (1, x.rank):
            return g.op("Flatten", x)
        return g.reshape(x, [*g.lengths(x, 0, start), g.count(x, start, stop), *g.lengths(x, stop)])


class Reshape(Layer):
    shares_memory = lends_gradient = True

    def configure(self) -> None:
        self.dims: list[int] = list(self.param.shape.dim)
        require(
            self.dims.count(-1) <= 1 and min(self.dims, default=0) >= -1,
            "reshape_param.shape may have one negative dim, which is -1",
        )

    def _replaced_axes(self, rank: int) -> tuple[int, int]:
        param = self.param
        start = param.axis if param.axis >= 0 else rank + param.axis + 1
        return start, rank if param.num_axes == -1 else start + param.num_axes

    def top_shapes(self, shape: Shape) -> list[Shape]:
        start, end = self._replaced_axes(len(shape))
        require(0 <= start <= end <= len(shape), "reshape_param's axis and num_axes reach too far")
        beyond = self.dims[len(shape) - start :]
        require(0 not in beyond, "reshape_param.shape has a 0 where there is no axis to copy")
        middle = [dim or shape[start + index] for index, dim in enumerate(self.dims)]
        dims, count = [*shape[:start], *middle, *shape[end:]], math.prod(shape)
        if -1 in dims:
            dims[dims.index(-1)] = count // max(1, -math.prod(dims))
        require(math.prod(dims) == count, f"reshape_param.shape {self.dims} does not fit")
        return [tuple(dims)]

    def lower(self, *bottoms: Shape) -> Op:
        start, stop = self._replaced_axes(rank := len(bottoms[0]))
        return Op(reshape, self.dims, start=start, stop=None if stop == rank else stop)

    def lower_for_port(self, *bottoms: Shape) -> Op:
        """Where only the last axis is split, torch has a method."""
        last = len(bottoms[0]) - 1
        kept, parts = self.dims[:last], tuple(self.dims[last:])
        is_whole = self._replaced_axes(last + 1) == (0, last + 1)
        splits = is_whole and set(kept) == {0} and parts and all(parts)
        return Op(Tensor.unflatten, last, parts) if splits else self.lower(*bottoms)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        """In both languages, 0 copies the length of the axis in the same place."""
        start, stop = self._replaced_axes(x.rank)
        lengths: list[Length] = [*[0] * start, *self.dims, *g.lengths(x, stop)]
        for axis, dim in enumerate(x.dims[: len(lengths)]):
            if lengths[axis] == 0 and isinstance(dim, int):
                lengths[axis] = dim
        return g.reshape(x, lengths)


class Crop(Layer):
    """The second bottom gives only its shape."""

    def _offsets(self, shape: Shape) -> list[int]:
        """One for each axis that is cut."""
        count = len(shape) - canonical_axis(self.param.axis, shape, "crop_param.axis")
        offsets = list(self.param.offset) or [0]
        require(len(offsets) in (1, count), f"give crop_param.offset once, or {count} times")
        return offsets * (count // len(offsets))

    def top_shapes(self, shape: Shape, pattern: Shape) -> list[Shape]:
        require(len(pattern) >= len(shape), "the second bottom has too few axes")
        offsets = self._offsets(shape)
        axis = len(shape) - len(offsets)
        fits = all(at + pattern[n] <= shape[n] for n, at in enumerate(offsets, start=axis))
        require(fits, f"a crop at crop_param.offset {offsets} reaches outside the first bottom")
        return [shape[:axis] + pattern[axis : len(shape)]]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(crop_like, offsets=tuple(self._offsets(bottoms[0])))

    def onnx(self, g: Writer, x: Wire, pattern: Wire) -> Wire:
        axes = list(range(x.rank)[self.param.axis :])
        starts = self._offsets(x.shape)
        stops = [g.length(pattern, axis) + start for axis, start in zip(axes, starts, strict=True)]
        return g.op("Slice", x, starts, stops, axes)


class Tile(Layer):
    positive_fields = ("tiles",)

    def _repeats(self, shape: Shape) -> list[int]:
        tiled = canonical_axis(self.param.axis, shape, "tile_param.axis")
        return [self.param.tiles if axis == tiled else 1 for axis in range(len(shape))]

    def top_shapes(self, shape: Shape) -> list[Shape]:
        return [tuple(map(operator.mul, shape, self._repeats(shape)))]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Tensor.repeat, *self._repeats(bottoms[0]))

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Tile", x, self._repeats(x.shape))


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
