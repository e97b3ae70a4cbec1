"""Pooling, and spatial pyramids of it."""

import math

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, register
from caffelike.layers.windows import Grid
from caffelike.randomness.generators import Randomness


class Pooled(Layer):
    def grid_over(
        self, shape: Shape, kernel: Shape, stride: Shape, pad: Shape, rounds_up: bool = True
    ) -> Grid:
        require(len(shape) == 4, f"the bottom must have four axes, but is {describe(shape)}")
        require(
            not any(pad) or self.param.pool != self.param.STOCHASTIC,
            "STOCHASTIC pooling cannot be padded",
        )
        return Grid(shape, kernel, stride, pad, rounds_up)

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.randomness = randomness
        self.is_recordable = self.param.pool != self.param.STOCHASTIC

    def pool(self, x: Tensor, grid: Grid) -> Tensor:
        if self.param.pool == self.param.MAX:
            return grid.maximum(x)[0]
        if self.param.pool == self.param.AVE:
            return grid.average(x)
        if self.in_train_phase:
            return grid.sample(x, self.randomness.fill_uniform(x.new_empty(grid.top_shape)))
        return grid.expectation(x)


@register
class Pooling(Pooled):
    blocks = ("pooling_param",)
    top_count = (1, 2)

    def configure(self) -> None:
        param = self.param
        require(
            len(self.spec.top) == 1 or param.pool == param.MAX,
            "only MAX pooling has a second top",
        )
        self.kernel = self._pair("kernel_size", "kernel")
        self.stride, self.pad = self._pair("stride", "stride"), self._pair("pad", "pad")
        if param.global_pooling:
            require(
                (self.kernel, self.stride, self.pad) == ((0, 0), (1, 1), (0, 0)),
                "pooling_param.global_pooling takes no kernel_size, stride or pad",
            )
            return
        require(min(self.kernel) > 0, "pooling_param.kernel_size must be set and positive")
        require(min(self.stride) > 0, "pooling_param.stride must be positive")
        require(
            self.pad[0] < self.kernel[0] and self.pad[1] < self.kernel[1],
            "pooling_param.pad must be less than kernel_size",
        )

    def _pair(self, field: str, stem: str) -> Shape:
        names = (f"{stem}_h", f"{stem}_w")
        given = [self.param.HasField(name) for name in names]
        # Caffe never reads a lone kernel_h or kernel_w beside kernel_size.
        if not any(given) or (stem == "kernel" and not all(given) and self.param.HasField(field)):
            return (getattr(self.param, field),) * 2
        require(
            all(given) and not self.param.HasField(field),
            f"pooling_param takes {field}, or both {names[0]} and {names[1]}",
        )
        return tuple(getattr(self.param, name) for name in names)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], param = bottoms, self.param
        kernel = shape[2:] if param.global_pooling else self.kernel
        rounds_up = param.round_mode == param.CEIL
        self.grid = self.grid_over(shape, kernel, self.stride, self.pad, rounds_up)
        return [self.grid.top_shape] * len(self.spec.top)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if len(self.spec.top) == 1:
            return self.pool(x, self.grid)
        maxima, positions = self.grid.maximum(x)
        return [maxima, positions.to(x.dtype)]


@register
class SPP(Pooled):
    """Level n has about 2**n windows a side. They are padded to fit, not stretched."""

    blocks = ("spp_param",)

    def configure(self) -> None:
        require(self.param.pyramid_height > 0, "spp_param.pyramid_height must be set and positive")

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        self.grids = [self._level(shape, 2**level) for level in range(self.param.pyramid_height)]
        if len(self.grids) == 1:
            return [self.grids[0].top_shape]
        return [(shape[0], sum(math.prod(grid.top_shape[1:]) for grid in self.grids))]

    def _level(self, shape: Shape, bins: int) -> Grid:
        kernel = tuple(math.ceil(size / bins) for size in shape[2:])
        pad = tuple((-size % bins + 1) // 2 for size in shape[2:])
        require(
            all(margin < size for margin, size in zip(pad, kernel, strict=True)),
            f"spp_param.pyramid_height is too great for a bottom that is {describe(shape)}",
        )
        return self.grid_over(shape, kernel, kernel, pad)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.pool(x, grid) for grid in self.grids]
        return torch.cat([level.flatten(1) for level in levels], 1) if levels[1:] else levels[0]
