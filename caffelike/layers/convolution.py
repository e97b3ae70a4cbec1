"""Convolution."""

import torch
from torch import Tensor
from torch.nn import functional as F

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

_BY_SPATIAL_AXES = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@register
class Convolution(Layer):
    """Axes before `axis` are batch axes. Several bottoms share the weights, a top for each."""

    blocks = ("convolution_param",)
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
        self.axis = canonical_axis(self.param.axis, bottoms[0], "convolution_param.axis")
        self.channels, *sizes = bottoms[0][self.axis :]
        require(
            len(sizes) in _BY_SPATIAL_AXES,
            f"{len(sizes)} spatial axes are not supported yet",
        )
        self.kernel = self._per_axis("kernel_size", "kernel", len(sizes), default=0, least=1)
        self.stride = self._per_axis("stride", "stride", len(sizes), default=1, least=1)
        self.pad = self._per_axis("pad", "pad", len(sizes), default=0, least=0)
        self.dilation = self._per_axis("dilation", None, len(sizes), default=1, least=1)
        groups = self.param.group
        require(
            self.channels % groups == 0,
            f"convolution_param.group {groups} must divide the bottom's {self.channels} channels",
        )
        shape = (self.param.num_output, self.channels // groups, *self.kernel)
        return weight_and_bias(self.param, shape)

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
        require(min(sizes) >= least, f"convolution_param.{field} must be set and positive")
        return sizes

    def _room(self, sizes: Shape) -> list[int]:
        """How far the kernel can slide along each axis."""
        return [
            size + 2 * pad - dilation * (kernel - 1) - 1
            for size, pad, dilation, kernel in zip(
                sizes, self.pad, self.dilation, self.kernel, strict=True
            )
        ]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape = bottoms[0]
        require(len(set(bottoms)) == 1, "the bottoms' shapes differ")
        require(
            len(shape) == self.axis + 1 + len(self.kernel) and shape[self.axis] == self.channels,
            f"the bottom is {describe(shape)}, but the weights need {self.channels} channels "
            f"and {len(self.kernel)} spatial axes",
        )
        # Caffe rounds towards zero, so a kernel that is a little too large still gives one value.
        rooms = self._room(shape[self.axis + 1 :])
        sizes = [int(room / stride) + 1 for room, stride in zip(rooms, self.stride, strict=True)]
        require(
            min(sizes) > 0,
            f"convolution_param.kernel_size {describe(self.kernel)} is too large "
            f"for a bottom that is {describe(shape)}",
        )
        self.overhang = [side for room in reversed(rooms) for side in (0, max(0, -room))]
        return [(*shape[: self.axis], self.param.num_output, *sizes)] * len(bottoms)

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return Trait.VALUES, None

    def forward(self, *bottoms: Tensor) -> Tensor | list[Tensor]:
        tops = [self._convolve(x) for x in bottoms]
        return tops if len(tops) > 1 else tops[0]

    def _convolve(self, x: Tensor) -> Tensor:
        weight, *bias = self.blobs()
        batch_axes = x.shape[: self.axis]
        if self.axis != 1:
            x = x.reshape(-1, *x.shape[self.axis :])
        if any(self.overhang):
            x = F.pad(x, self.overhang)
        stride = self.stride
        if max(self.kernel) == 1 < max(stride) and not any(self.pad):
            # The same sum. oneDNN's strided 1 x 1 kernel overruns its buffer and gives wrong
            # weight gradients on few channels, channels-last (uxlfoundation/oneDNN issue 6035).
            x = x[:, :, *(slice(None, None, step) for step in stride)]
            stride = (1,) * len(stride)
        if x.ndim == 4:
            x = x.to(memory_format=torch.channels_last)
        convolve = _BY_SPATIAL_AXES[len(self.kernel)]
        y = convolve(
            x, weight, bias[0] if bias else None, stride, self.pad, self.dilation, self.param.group
        )
        return y if self.axis == 1 else y.reshape(*batch_axes, *y.shape[1:])
