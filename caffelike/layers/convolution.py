"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.devices import wants_channels_last
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import (
    MANY,
    Blob,
    Layer,
    Trait,
    canonical_axis,
    register,
    weight_and_bias,
)
from caffelike.layers.windows import sliding

_CONVOLUTIONS = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_DECONVOLUTIONS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class Sliding(Layer):
    """Slides a kernel over the axes after `axis`. Those before it are batch axes."""

    blocks = ("convolution_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.axis = canonical_axis(self.param.axis, bottoms[0], "convolution_param.axis")
        self.channels, *sizes = bottoms[0][self.axis :]
        self.read_geometry(len(sizes))
        return []

    def read_geometry(self, axes: int) -> None:
        self.kernel = self._per_axis("kernel_size", "kernel", axes, default=0, least=1)
        self.stride = self._per_axis("stride", "stride", axes, default=1, least=1)
        self.pad = self._per_axis("pad", "pad", axes, default=0, least=0)
        self.dilation = self._per_axis("dilation", None, axes, default=1, least=1)
        self.reach = [
            dilation * (kernel - 1) + 1
            for dilation, kernel in zip(self.dilation, self.kernel, strict=True)
        ]

    def _per_axis(self, field: str, stem: str | None, axes: int, default: int, least: int) -> Shape:
        """A size given once, once for each axis, or as <stem>_h and <stem>_w."""
        values = list(getattr(self.param, field))
        pair = [f"{stem}_h", f"{stem}_w"] if stem else []
        if any(self.param.HasField(name) for name in pair):
            named = " and ".join(pair)
            require(not values, f"convolution_param takes {field}, or {named}, not both")
            require(axes == 2, f"convolution_param's {named} need two spatial axes")
            values, field = [getattr(self.param, name) for name in pair], named
        require(
            len(values) in (0, 1, axes), f"give convolution_param.{field} once, or {axes} times"
        )
        sizes = tuple(values) if len(values) == axes else tuple(values or [default]) * axes
        require(
            all(size >= least for size in sizes),
            f"convolution_param.{field} must be set and positive",
        )
        return sizes

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape = bottoms[0]
        require(len(set(bottoms)) == 1, "the bottoms' shapes differ")
        require(
            len(shape) == self.axis + 1 + len(self.kernel) and shape[self.axis] == self.channels,
            f"the bottom is {describe(shape)}, but the layer needs {self.channels} channels "
            f"and {len(self.kernel)} spatial axes",
        )
        top = (*shape[: self.axis], self.top_channels(), *self.top_sizes(shape))
        # A pointwise kernel reads straight from the memory that it writes, in Caffe.
        self.runs_in_place = top == shape and math.prod(self.kernel) > 1
        return [top] * len(bottoms)

    def top_channels(self) -> int:
        return int(self.param.num_output)

    def top_sizes(self, shape: Shape) -> list[int]:
        rooms = [
            size + 2 * pad - reach
            for size, pad, reach in zip(shape[self.axis + 1 :], self.pad, self.reach, strict=True)
        ]
        # Caffe rounds towards zero, so a kernel that is a little too large still gives one value.
        sizes = [int(room / stride) + 1 for room, stride in zip(rooms, self.stride, strict=True)]
        require(
            all(size > 0 for size in sizes),
            f"convolution_param.kernel_size {describe(self.kernel)} is too large "
            f"for a bottom that is {describe(shape)}",
        )
        self.overhang = [side for room in reversed(rooms) for side in (0, max(0, -room))]
        return sizes

    def forward(self, *bottoms: Tensor) -> Tensor | list[Tensor]:
        tops = []
        for x in bottoms:
            y = self.slide(x if self.axis == 1 else x.reshape(-1, *x.shape[self.axis :]))
            tops.append(y if self.axis == 1 else y.reshape(*x.shape[: self.axis], *y.shape[1:]))
        return tops if len(tops) > 1 else tops[0]

    def slide(self, x: Tensor) -> Tensor:
        """Takes one batch axis."""
        raise NotImplementedError


@register
class Im2col(Sliding):
    def top_channels(self) -> int:
        return self.channels * math.prod(self.kernel)

    def slide(self, x: Tensor) -> Tensor:
        padded = _padded(F.pad(x, self.overhang), self.pad)
        return _columns(padded, self.kernel, self.stride, self.dilation)


class Filtering(Sliding):
    """Several bottoms share the weights, a top for each."""

    bottom_count = top_count = (1, MANY)

    def configure(self) -> None:
        param = self.param
        require(len(self.spec.top) == len(self.spec.bottom), "give one top for each bottom")
        require(param.num_output > 0, "convolution_param.num_output must be positive")
        require(
            param.group > 0 and param.num_output % param.group == 0,
            f"convolution_param.group {param.group} must divide num_output {param.num_output}",
        )

    def declare(self, *bottoms: Shape) -> list[Blob]:
        super().declare(*bottoms)
        groups = self.param.group
        require(
            self.channels % groups == 0,
            f"convolution_param.group {groups} must divide the bottom's {self.channels} channels",
        )
        filters, channels = self.weight_channels()
        return weight_and_bias(self.param, (filters, channels // groups, *self.kernel))

    def weight_channels(self) -> tuple[int, int]:
        return self.param.num_output, self.channels

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE

    def weights(self) -> tuple[Tensor, Tensor | None]:
        weight, *bias = self.blobs()
        return weight, bias[0] if bias else None

    @property
    def skips_pixels(self) -> bool:
        """oneDNN's strided 1 x 1 kernel overruns its buffer and gives wrong weight gradients on
        few channels, channels-last (uxlfoundation/oneDNN issue 6035)."""
        return math.prod(self.kernel) == 1 < math.prod(self.stride) and not any(self.pad)


@register
class Convolution(Filtering):
    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * math.prod(self.declared[0].shape[1:]) * sum(map(math.prod, tops))

    def slide(self, x: Tensor) -> Tensor:
        stride, groups = self.stride, self.param.group
        if any(self.overhang):
            x = F.pad(x, self.overhang)
        if len(self.kernel) not in _CONVOLUTIONS:
            return _by_columns(_padded(x, self.pad), *self.weights(), stride, self.dilation, groups)
        if self.skips_pixels:
            x, stride = x[:, :, *_every(stride)], (1,) * len(stride)
        if x.ndim == 4 and wants_channels_last(x):
            x = _channels_last(x)
        convolve = _CONVOLUTIONS[len(self.kernel)]
        return convolve(x, *self.weights(), stride, self.pad, self.dilation, groups)


@register
class Deconvolution(Filtering):
    def weight_channels(self) -> tuple[int, int]:
        return self.channels, self.param.num_output

    def top_sizes(self, shape: Shape) -> list[int]:
        along = zip(shape[self.axis + 1 :], self.stride, self.reach, self.pad, strict=True)
        sizes = [stride * (size - 1) + reach - 2 * pad for size, stride, reach, pad in along]
        require(
            all(size > 0 for size in sizes),
            f"convolution_param.pad leaves nothing of a bottom that is {describe(shape)}",
        )
        return sizes

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * math.prod(self.declared[0].shape[1:]) * sum(map(math.prod, bottoms))

    def slide(self, x: Tensor) -> Tensor:
        (weight, bias), groups, axes = self.weights(), self.param.group, len(self.kernel)
        if axes in _DECONVOLUTIONS and not self.skips_pixels:
            return _DECONVOLUTIONS[axes](
                x, weight, bias, self.stride, self.pad, 0, groups, self.dilation
            )
        # The same as a convolution, with the kernel mirrored, of the input spread out with zeros.
        sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], self.stride, strict=True)]
        spread = x.new_zeros((*x.shape[:2], *sizes))
        spread[:, :, *_every(self.stride)] = x
        margins = [reach - 1 - pad for reach, pad in zip(self.reach, self.pad, strict=True)]
        mirrored = weight.flip(list(range(2, 2 + axes)))
        mirrored = mirrored.reshape(groups, -1, *weight.shape[1:]).transpose(1, 2).flatten(0, 1)
        return _by_columns(
            _padded(spread, margins), mirrored, bias, (1,) * axes, self.dilation, groups
        )


def _channels_last(x: Tensor) -> Tensor:
    if x.shape[1] == 1 and x.is_contiguous():  # Only the strides change; torch would copy, slowly.
        return x.view(len(x), *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.to(memory_format=torch.channels_last)


def _every(stride: Shape) -> list[slice]:
    return [slice(None, None, step) for step in stride]


def _padded(x: Tensor, margins: Sequence[int]) -> Tensor:
    return F.pad(x, [margin for margin in reversed(margins) for _ in range(2)])


def _columns(x: Tensor, kernel: Shape, stride: Shape, dilation: Shape) -> Tensor:
    """Each window's values along the channel axis."""
    axes = len(kernel)
    windows = sliding(x, kernel, stride, dilation)
    inside, positions = range(2 + axes, 2 + 2 * axes), range(2, 2 + axes)
    return windows.permute(0, 1, *inside, *positions).flatten(1, 1 + axes)


def _by_columns(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Shape, dilation: Shape, groups: int
) -> Tensor:
    """For the numbers of axes that torch has no convolution for."""
    columns = _columns(x, weight.shape[2:], stride, dilation)
    sizes, depth = columns.shape[2:], weight[0].numel()
    y = weight.reshape(groups, -1, depth) @ columns.reshape(-1, groups, depth, math.prod(sizes))
    y = y.flatten(1, 2) if bias is None else y.flatten(1, 2) + bias[:, None]
    return y.reshape(*y.shape[:2], *sizes)
