"""C3D's layers, over (items, channels, time, height, width)."""

import math
from collections.abc import Sequence
from typing import ClassVar

from caffelike.errors import require
from caffelike.forks.volumes.nn import C3DConv, c3d_avg_pool, c3d_max_pool
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Blob, Content, Layer, Reads, require_channels
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op


class Volumetric(Layer):
    def configure(self) -> None:
        param = self.param
        self.kernel: Shape = (param.kernel_depth, param.kernel_size, param.kernel_size)
        self.stride: Shape = (param.temporal_stride, param.stride, param.stride)
        self.pad: Shape = (getattr(param, "temporal_pad", 0), param.pad, param.pad)
        require(
            all(self.kernel + self.stride),
            f"{self.blocks[0]} needs kernel_size and kernel_depth, and positive strides",
        )

    def top_shapes(self, shape: Shape) -> list[Shape]:
        require(len(shape) == 5, "it takes clips, which have five axes")
        sizes = list(map(self.top_size, shape[2:], self.kernel, self.stride, self.pad))
        window = f"a kernel of {describe(self.kernel)} with strides of {describe(self.stride)}"
        require(min(sizes) > 0, f"{window} does not fit")
        return [(shape[0], self.top_channels(shape), *sizes)]

    def top_channels(self, shape: Shape) -> int:
        return shape[1]

    def top_size(self, size: int, kernel: int, stride: int, pad: int) -> int:
        raise NotImplementedError


class Convolution3D(Volumetric):
    blocks: ClassVar[tuple[str, ...]] = ("convolution3d_param",)
    transposed = False
    has_spare_top = suits_bfloat16 = True
    reads = Reads(Content.EVERY_VALUE)

    @property
    def has_bias(self) -> bool:
        """C3D's deconvolution reads this from the block of the two-dimensional layers."""
        return bool(getattr(self.spec, self.blocks[-1]).bias_term)

    def ignored_fields(self) -> list[str]:
        is_unread = {
            "group": self.param.group != 1,
            "bias_term": self.param.bias_term != self.has_bias,
        }
        unread = [f"convolution3d_param.{name}" for name in is_unread if is_unread[name]]
        return super().ignored_fields() + unread

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param, self.channels = self.param, math.prod(bottoms[0][1:2])
        require(param.num_output, "convolution3d_param.num_output must be positive")
        pair = (param.num_output, self.channels)[:: -1 if self.transposed else 1]
        weight = Blob("weight", (*pair, *self.kernel), param.weight_filler, "weight_filler")
        bias = Blob("bias", (1, 1, 1, 1, param.num_output), param.bias_filler, "bias_filler")
        return [weight, bias] if self.has_bias else [weight]

    def top_channels(self, shape: Shape) -> int:
        require_channels(shape, self.channels)
        return int(self.param.num_output)

    def top_size(self, size: int, kernel: int, stride: int, pad: int) -> int:
        return (size + 2 * pad - kernel) // stride + 1

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        [places] = bottoms if self.transposed else tops
        return 2 * math.prod(self.declared[0].shape[1:]) * math.prod(places)

    def lower(self, *bottoms: Shape) -> Op:
        geometry = self.declared[0].shape, self.stride, self.pad
        return Op(C3DConv, *geometry, bias=self.has_bias, transposed=self.transposed)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        weights = g.weights(weight=g.blobs[0], bias=g.blobs[1].flatten() if self.has_bias else None)
        kind = "ConvTranspose" if self.transposed else "Conv"
        return g.op(kind, x, *weights, strides=self.stride, pads=self.pad * 2)


class Deconvolution3D(Convolution3D):
    blocks = ("convolution3d_param", "convolution_param")
    transposed = True

    def top_size(self, size: int, kernel: int, stride: int, pad: int) -> int:
        return (size - 1) * stride + kernel - 2 * pad


class Pooling3D(Volumetric):
    def configure(self) -> None:
        super().configure()
        self.averages: bool = self.param.pool == self.param.AVE
        require(self.averages or not self.param.pad, "only AVE pooling takes pooling3d_param.pad")

    def top_size(self, size: int, kernel: int, stride: int, pad: int) -> int:
        """Rounded up. For a last window that is empty, C3D would give -FLT_MAX or divide by 0."""
        last = math.ceil((size + 2 * pad - kernel) / stride)
        return last + 1 if last * stride < size + 2 * pad else 0

    def lower(self, *bottoms: Shape) -> Op:
        if self.averages:
            return Op(c3d_avg_pool, self.kernel, self.stride, pad=self.param.pad)
        return Op(c3d_max_pool, self.kernel, self.stride)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        """Rounding up is written as padding at the end, as for Pooling."""
        ends = [min(pair) - 1 for pair in zip(self.kernel, self.stride, strict=True)]
        windows = {"kernel_shape": self.kernel, "strides": self.stride, "pads": [0, 0, 0, *ends]}
        y = g.op("Pad", x, [0, 0, *self.pad] * 2) if self.param.pad else x
        return g.op("AveragePool" if self.averages else "MaxPool", y, **windows)
