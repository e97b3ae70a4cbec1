"""Layers that give a blob's values another shape."""

import math

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, canonical_axis, listed, register


class View(Layer):
    shape: Shape

    def shares_memory(self) -> bool:
        return True

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(self.shape)


@register
class Flatten(View):
    blocks = ("flatten_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        start = canonical_axis(self.param.axis, shape, "flatten_param.axis")
        end = canonical_axis(self.param.end_axis, shape, "flatten_param.end_axis") + 1
        require(start <= end, "flatten_param.end_axis lies before axis")
        self.shape = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
        return [self.shape]


@register
class Reshape(View):
    blocks = ("reshape_param",)

    def configure(self) -> None:
        self.dims: list[int] = list(self.param.shape.dim)
        require(
            self.dims.count(-1) <= 1 and min(self.dims, default=0) >= -1,
            "reshape_param.shape may have one negative dim, which is -1",
        )

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], param = bottoms, self.param
        start = param.axis if param.axis >= 0 else len(shape) + param.axis + 1
        end = len(shape) if param.num_axes == -1 else start + param.num_axes
        require(
            0 <= start <= end <= len(shape),
            f"reshape_param's axis and num_axes reach outside a bottom that is {describe(shape)}",
        )
        require(
            0 not in self.dims[len(shape) - start :],
            f"reshape_param.shape has a 0 where the bottom, {describe(shape)}, has no axis to copy",
        )
        middle = [dim or shape[start + index] for index, dim in enumerate(self.dims)]
        dims = [*shape[:start], *middle, *shape[end:]]
        if -1 in dims:
            dims[dims.index(-1)] = math.prod(shape) // max(1, -math.prod(dims))
        require(
            math.prod(dims) == math.prod(shape),
            f"reshape_param.shape {self.dims} does not fit a bottom that is {describe(shape)}",
        )
        self.shape = tuple(dims)
        return [self.shape]

    def lends_gradient(self) -> bool:
        return True


@register
class Crop(Layer):
    """The second bottom gives only its shape."""

    blocks = ("crop_param",)
    bottom_count = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape, pattern = bottoms
        axis = canonical_axis(self.param.axis, shape, "crop_param.axis")
        lengths, offsets = pattern[axis : len(shape)], list(self.param.offset) or [0]
        require(
            len(pattern) >= len(shape), f"the second bottom has too few axes: {listed(bottoms)}"
        )
        require(
            len(offsets) in (1, len(lengths)),
            f"give crop_param.offset once, or {len(lengths)} times",
        )
        offsets *= len(lengths) // len(offsets)
        self.window = [slice(at, at + length) for at, length in zip(offsets, lengths, strict=True)]
        require(
            all(part.stop <= size for part, size in zip(self.window, shape[axis:], strict=True)),
            f"a crop to {describe(lengths)} at crop_param.offset {offsets} "
            f"reaches outside a bottom that is {describe(shape)}",
        )
        self.window[:0] = [slice(None)] * axis
        return [shape[:axis] + lengths]

    def forward(self, x: Tensor, pattern: Tensor) -> Tensor:
        return x[tuple(self.window)]


@register
class Tile(Layer):
    blocks = ("tile_param",)

    def configure(self) -> None:
        require(self.param.tiles > 0, "tile_param.tiles must be set and positive")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        tiled = canonical_axis(self.param.axis, shape, "tile_param.axis")
        self.repeats = [self.param.tiles if axis == tiled else 1 for axis in range(len(shape))]
        return [tuple(size * times for size, times in zip(shape, self.repeats, strict=True))]

    def forward(self, x: Tensor) -> Tensor:
        return torch.tile(x, self.repeats)
