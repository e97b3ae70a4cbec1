"""InnerProduct and Scale: weights applied across a blob."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Layer, Trait, canonical_axis, register, weight_and_bias


@register
class InnerProduct(Layer):
    blocks = ("inner_product_param",)

    def configure(self) -> None:
        require(self.param.num_output > 0, "inner_product_param.num_output must be positive")

    def _axis(self, shape: Shape) -> int:
        return canonical_axis(self.param.axis, shape, "inner_product_param.axis")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.inputs = math.prod(bottoms[0][self._axis(bottoms[0]) :])
        shape = (self.param.num_output, self.inputs)
        return weight_and_bias(self.param, shape[::-1] if self.param.transpose else shape)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        axis = self._axis(shape)
        require(
            math.prod(shape[axis:]) == self.inputs,
            f"the bottom is {describe(shape)}, but the weights need {self.inputs} values per item",
        )
        return [(*shape[:axis], self.param.num_output)]

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return Trait.VALUES, None

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.blobs()
        weight = weight.T if self.param.transpose else weight
        if x.requires_grad and x.ndim == 4 and not x.is_contiguous():
            # Left flat, the gradient would make the layers below convert larger tensors.
            x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return F.linear(x.flatten(self.param.axis), weight, *bias)


@register
class Scale(Layer):
    """Unlike broadcasting, which aligns last axes, the factor's first axis meets `axis`."""

    blocks = ("scale_param",)
    bottom_count = (1, 2)
    runs_in_place = True

    def _axis(self, shape: Shape) -> int:
        return canonical_axis(self.param.axis, shape, "scale_param.axis")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param, blobs = self.param, []
        if len(bottoms) == 1:
            available = bottoms[0][self._axis(bottoms[0]) :] if param.num_axes else ()
            require(
                -1 <= param.num_axes <= len(available),
                f"scale_param.num_axes must be from -1 to {len(available)}",
            )
            self.factor_shape = available if param.num_axes == -1 else available[: param.num_axes]
            filler = param.filler if param.HasField("filler") else FillerParameter(value=1)
            blobs.append(Blob("weight", self.factor_shape, filler))
        else:
            self.factor_shape = bottoms[1]
        if param.bias_term:
            blobs.append(Blob("bias", self.factor_shape, param.bias_filler, "bias_filler"))
        return blobs

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape = bottoms[0]
        factor = bottoms[1] if len(bottoms) > 1 else self.factor_shape
        axis = self._axis(shape) if factor else 0
        require(
            shape[axis : axis + len(factor)] == factor,
            f"the factor is {describe(factor)}, which does not match the bottom, "
            f"{describe(shape)}, from scale_param.axis {axis} on",
        )
        require(
            factor == self.factor_shape or not self.param.bias_term,
            f"the factor is {describe(factor)}, but the bias is {describe(self.factor_shape)}",
        )
        self.aligned = factor + (1,) * (len(shape) - axis - len(factor))
        return [shape]

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        in_place = self.spec.top[0] == self.spec.bottom[0]  # Then Caffe keeps a copy.
        return None if in_place else Trait.VALUES, None

    def forward(self, x: Tensor, *second: Tensor) -> Tensor:
        factor, *bias = (operand.reshape(self.aligned) for operand in (*second, *self.blobs()))
        return torch.addcmul(bias[0], x, factor) if bias else x * factor
