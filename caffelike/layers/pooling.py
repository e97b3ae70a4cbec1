"""Pooling."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Layer, register


@dataclass(frozen=True)
class Windows:
    """The windows along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    count: int

    @property
    def padding(self) -> tuple[int, int]:
        """Before and after the input, so that the windows cover it exactly. Negative crops."""
        return self.pad, (self.count - 1) * self.stride + self.kernel - self.pad - self.size

    @property
    def suits_torch(self) -> bool:
        """torch limits the padding to half a kernel, and drops a last window that is empty."""
        return 2 * self.pad <= self.kernel and (self.count - 1) * self.stride < self.size + self.pad

    def starts(self, device: torch.device) -> Tensor:
        return torch.arange(self.count, device=device) * self.stride - self.pad

    def lengths(self, device: torch.device) -> Tensor:
        """The divisor of an average counts padding, but not what hangs over beyond it."""
        return (self.size + self.pad - self.starts(device)).clamp(1, self.kernel)


@register
class Pooling(Layer):
    blocks = ("pooling_param",)
    top_count = (1, 2)

    def configure(self) -> None:
        param = self.param
        require(
            param.pool != param.STOCHASTIC, "pooling_param.pool STOCHASTIC is not supported yet"
        )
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
        if not any(given):
            return (getattr(self.param, field),) * 2
        require(
            all(given) and not self.param.HasField(field),
            f"pooling_param takes {field}, or both {names[0]} and {names[1]}",
        )
        return tuple(getattr(self.param, name) for name in names)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require(len(shape) == 4, f"the bottom must have four axes, but is {describe(shape)}")
        if self.param.global_pooling:
            self.kernel = shape[2:]
        self.rounds_up: bool = self.param.round_mode == self.param.CEIL
        self.rows, self.columns = map(self._windows, shape[2:], self.kernel, self.stride, self.pad)
        require(
            min(self.rows.count, self.columns.count) > 0,
            f"pooling_param.kernel_size {describe(self.kernel)} is too large "
            f"for a bottom that is {describe(shape)}",
        )
        return [(*shape[:2], self.rows.count, self.columns.count)] * len(self.spec.top)

    def _windows(self, size: int, kernel: int, stride: int, pad: int) -> Windows:
        rounded = math.ceil if self.rounds_up else math.floor
        count = rounded((size + 2 * pad - kernel) / stride) + 1
        if any(self.pad) and (count - 1) * stride >= size + pad:
            count -= 1
        return Windows(size, kernel, stride, pad, count)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        if self.param.pool == self.param.AVE:
            return self._average(x)
        maxima, positions = self._maximum(x)
        return [maxima, positions.to(x.dtype)] if len(self.spec.top) > 1 else maxima

    def _average(self, x: Tensor) -> Tensor:
        rows, columns = self.rows, self.columns
        if self.param.global_pooling:
            return x.mean((2, 3), keepdim=True)
        if rows.suits_torch and columns.suits_torch:
            return F.avg_pool2d(x, self.kernel, self.stride, self.pad, self.rounds_up)
        padded = F.pad(x, columns.padding + rows.padding)
        sums = F.avg_pool2d(padded, self.kernel, self.stride, divisor_override=1)
        return sums / torch.outer(rows.lengths(x.device), columns.lengths(x.device))

    def _maximum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima, and where each lies in its plane. An empty window gives 0 and -1."""
        rows, columns = self.rows, self.columns
        if rows.suits_torch and columns.suits_torch:
            return F.max_pool2d_with_indices(
                x, self.kernel, self.stride, self.pad, ceil_mode=self.rounds_up
            )
        padded = F.pad(x, columns.padding + rows.padding, value=-math.inf)
        maxima, found = F.max_pool2d_with_indices(padded, self.kernel, self.stride)
        row, column = found // padded.shape[3] - rows.pad, found % padded.shape[3] - columns.pad
        empty = (row >= rows.size) | (column >= columns.size)
        return maxima.masked_fill(empty, 0), (row * columns.size + column).masked_fill(empty, -1)
