"""Convolution, Deconvolution and Im2col, over any number of spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.devices import wants_channels_last
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import MANY, Blob, Content, Layer, Reads, canonical_axis, weight_and_bias
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op, one_or_all
from caffelike.nn.convolution import ConvNd, overhangs, padded, skips_pixels, unfold_columns

_CONVOLUTIONS = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_DECONVOLUTIONS = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}


class Sliding(Layer):
    """Slides a kernel over the axes after `axis`. Those before it are batch axes."""

    blocks = ("convolution_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.axis = canonical_axis(self.param.axis, bottoms[0], "convolution_param.axis")
        self.channels, *sizes = bottoms[0][self.axis :]
        self.read_geometry(len(sizes))
        keeps_shape = self.reshape(*bottoms)[0] == bottoms[0]
        # A pointwise kernel reads straight from the memory that it writes, in Caffe.
        self.runs_in_place = keeps_shape and math.prod(self.kernel) > 1
        return []

    def read_geometry(self, axes: int) -> None:
        self.kernel = self._per_axis("kernel_size", "kernel", axes, default=0, least=1)
        self.stride = self._per_axis("stride", "stride", axes, default=1, least=1)
        self.pad = self._per_axis("pad", "pad", axes, default=0, least=0)
        self.dilation = self._per_axis("dilation", None, axes, default=1, least=1)
        # DeepLab's first version says `hole`.
        if self.param.hole or self.param.HasField("hole_h") or self.param.HasField("hole_w"):
            require(not self.param.dilation, "convolution_param takes dilation or hole, not both")
            self.dilation = self._per_axis("hole", "hole", axes, default=1, least=1)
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
            f"it takes {self.channels} channels and {len(self.kernel)} spatial axes",
        )
        return [(*shape[: self.axis], self.top_channels(), *self.top_sizes(shape))] * len(bottoms)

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
            f"convolution_param.kernel_size {describe(self.kernel)} is too large",
        )
        return sizes

    def overhangs(self, shape: Shape) -> list[int]:
        return overhangs(shape[self.axis + 1 :], self.kernel, self.pad, self.dilation)

    def slide(
        self, g: Writer, x: Wire, kind: str, weight: Tensor, bias: Tensor | None, groups: int
    ) -> Wire:
        """ONNX takes one batch axis, and at least one spatial axis."""
        axis, spatial = self.axis, len(self.kernel)
        y = x
        if axis != 1 or not spatial:
            y = g.reshape(x, [g.count(x, 0, axis), *g.lengths(x, axis), *[1] * (not spatial)])
        overhang = self.overhangs(x.shape) if kind == "Conv" else [0] * spatial
        y = g.op(
            kind,
            y,
            *g.weights(weight=weight if spatial else weight[..., None], bias=bias),
            kernel_shape=self.kernel or [1],
            strides=self.stride or [1],
            dilations=self.dilation or [1],
            pads=[*self.pad, *map(sum, zip(self.pad, overhang, strict=True))] or [0, 0],
            group=groups,
        )
        if axis == 1 and spatial:
            return y
        result = Wire(g, y.name, ("?", self.top_channels(), *"?" * spatial))
        return g.reshape(y, [*g.lengths(x, 0, axis), *g.lengths(result, 1)])


class Im2col(Sliding):
    def top_channels(self) -> int:
        return self.channels * math.prod(self.kernel)

    def lower(self, *bottoms: Shape) -> Op:
        geometry = self.kernel, self.stride, self.pad, self.dilation
        return Op(unfold_columns, *geometry, axis=self.axis)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        """A convolution whose filters each pick one place of the window."""
        picks = torch.eye(math.prod(self.kernel)).repeat(self.channels, 1)
        weight = picks.reshape(-1, 1, *self.kernel)
        return self.slide(g, x, "Conv", weight, None, self.channels)


class Filtering(Sliding):
    """Several bottoms share the weights, a top for each."""

    bottom_count = top_count = (1, MANY)
    transposed = False
    has_spare_top = suits_bfloat16 = True
    reads = Reads(Content.EVERY_VALUE)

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
        pair = self.param.num_output, self.channels
        filters, channels = reversed(pair) if self.transposed else pair
        return weight_and_bias(self.param, (filters, channels // groups, *self.kernel))

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        places = sum(map(math.prod, bottoms if self.transposed else tops))
        return 2 * math.prod(self.declared[0].shape[1:]) * places

    def lower(self, *bottoms: Shape) -> Op:
        param, modules = self.param, _DECONVOLUTIONS if self.transposed else _CONVOLUTIONS
        options = {"groups": param.group, "bias": param.bias_term}
        is_usual = self.axis == len(bottoms) == 1 and len(self.kernel) in modules
        torch_differs = self.skips_pixels if self.transposed else any(self.overhangs(bottoms[0]))
        if torch_differs or not is_usual:
            geometry = self.declared[0].shape, self.stride, self.pad, self.dilation
            return Op(ConvNd, *geometry, **options, transposed=self.transposed, axis=self.axis)
        return Op(
            modules[len(self.kernel)],
            self.channels,
            param.num_output,
            one_or_all(self.kernel),
            stride=one_or_all(self.stride),
            padding=one_or_all(self.pad),
            dilation=one_or_all(self.dilation),
            **options,
        )

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        filters, channels, *kernel = module.weight.shape
        padding = [0] if module.padding == "valid" else module.padding
        if padding == "same":
            padding = [
                gap * (size - 1) // 2 for gap, size in zip(module.dilation, kernel, strict=True)
            ]
        sizes = {"stride": module.stride, "pad": padding, "dilation": module.dilation}
        return {
            "num_output": channels * module.groups if cls.transposed else filters,
            "bias_term": None if module.bias is not None else False,
            "group": module.groups if module.groups > 1 else None,
            "kernel_size": _once_if_equal(kernel),
        } | {name: _once_if_equal(each) for name, each in sizes.items()}

    @property
    def skips_pixels(self) -> bool:
        return skips_pixels(self.kernel, self.stride, self.pad)

    def onnx(self, g: Writer, *bottoms: Wire) -> list[Wire]:
        weight, groups = g.blobs[0], self.param.group
        factor, bias = g.absorbed_into_bias()
        if factor is not None:
            # A deconvolution's outputs lie along the second axis, within each group.
            grouped = weight.reshape(groups, -1, weight.shape[1], math.prod(self.kernel))
            shape = (groups, 1, -1, 1) if self.transposed else (groups, -1, 1, 1)
            weight = (grouped * factor.reshape(shape)).reshape(weight.shape)
        kind = "ConvTranspose" if self.transposed else "Conv"
        return [self.slide(g, x, kind, weight, bias, groups) for x in bottoms]


class Convolution(Filtering):
    modules_read = tuple(_CONVOLUTIONS.values())

    def arrange(self, bottom: Tensor) -> Tensor:
        if self.axis != 1:
            return bottom
        if min(bottom.shape[2:], default=0) < max(self.reach, default=0):  # Reshaped to be tiny.
            bottom = padded(bottom, [0] * len(self.kernel), self.overhangs(bottom.shape))
        if self.skips_pixels:  # In training, a fusion drops the pixels first.
            return bottom.contiguous()
        return channels_last(bottom)


class Deconvolution(Filtering):
    transposed = True
    modules_read = tuple(_DECONVOLUTIONS.values())

    def top_sizes(self, shape: Shape) -> list[int]:
        along = zip(shape[self.axis + 1 :], self.stride, self.reach, self.pad, strict=True)
        sizes = [stride * (size - 1) + reach - 2 * pad for size, stride, reach, pad in along]
        require(all(size > 0 for size in sizes), "convolution_param.pad leaves nothing")
        return sizes


def _once_if_equal(sizes: int | Sequence[int]) -> list[int]:
    size = sizes if isinstance(sizes, int) else one_or_all(sizes)
    return [size] if isinstance(size, int) else list(size)


def channels_last(x: Tensor) -> Tensor:
    """Where the device wants that."""
    if x.ndim != 4 or not wants_channels_last(x):
        return x
    if x.shape[1] == 1 and x.is_contiguous():  # Only the strides change; torch would copy, slowly.
        return x.view(len(x), *x.shape[2:], 1).permute(0, 3, 1, 2)
    return x.to(memory_format=torch.channels_last)
