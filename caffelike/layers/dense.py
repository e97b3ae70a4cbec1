"""Weights applied across a blob."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.devices import wants_channels_last
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Layer, Trait, canonical_axis, register, weight_and_bias
from caffelike.layers.indices import IndexGuard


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

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * self.inputs * math.prod(tops[0])

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        weight, *bias = self.blobs()
        weight = weight.T if self.param.transpose else weight
        if x.requires_grad and x.ndim == 4 and not x.is_contiguous() and wants_channels_last(x):
            # Left flat, the gradient would make the layers below convert larger tensors.
            x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return F.linear(x.flatten(self.param.axis), weight, *bias)


@register
class Embed(Layer):
    blocks = ("embed_param",)

    def configure(self) -> None:
        for field in ("num_output", "input_dim"):
            require(getattr(self.param, field) > 0, f"embed_param.{field} must be positive")
        self.guard = IndexGuard("index", "rows of the table; check embed_param.input_dim")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        return weight_and_bias(self.param, (self.param.input_dim, self.param.num_output))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(*bottoms[0], self.param.num_output)]

    def has_gradient(self, bottom: int) -> bool:
        return False

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, indices: Tensor) -> Tensor:
        weight, *bias = self.blobs()
        rows = F.embedding(self.guard.admit(indices.long(), len(weight)), weight)
        return rows + bias[0] if bias else rows

    def verify(self) -> None:
        self.guard.verify()


class Broadcasting(Layer):
    """Applies an operand, learned or a second bottom, whose first axis meets `axis`.

    That is unlike broadcasting in torch, which aligns the last axes.
    """

    bottom_count = (1, 2)
    runs_in_place = True

    def _axis(self, shape: Shape) -> int:
        return canonical_axis(self.param.axis, shape, f"{self.blocks[0]}.axis")

    def declare_operand(self, name: str, default: float, *bottoms: Shape) -> list[Blob]:
        param = self.param
        if len(bottoms) > 1:
            self.operand_shape = bottoms[1]
            return []
        available = bottoms[0][self._axis(bottoms[0]) :] if param.num_axes else ()
        require(
            -1 <= param.num_axes <= len(available),
            f"{self.blocks[0]}.num_axes must be from -1 to {len(available)}",
        )
        self.operand_shape = available if param.num_axes == -1 else available[: param.num_axes]
        filler = param.filler if param.HasField("filler") else FillerParameter(value=default)
        return [Blob(name, self.operand_shape, filler)]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape = bottoms[0]
        operand = bottoms[1] if len(bottoms) > 1 else self.operand_shape
        axis = self._axis(shape) if operand else 0
        require(
            shape[axis : axis + len(operand)] == operand,
            f"the operand is {describe(operand)}, which does not match the bottom, "
            f"{describe(shape)}, from {self.blocks[0]}.axis {axis} on",
        )
        require(
            operand == self.operand_shape or not self.declared,
            f"the operand is {describe(operand)}, but the bias is {describe(self.operand_shape)}",
        )
        self.aligned = operand + (1,) * (len(shape) - axis - len(operand))
        return [shape]

    def operands(self, second: Sequence[Tensor]) -> list[Tensor]:
        return [operand.reshape(self.aligned) for operand in (*second, *self.blobs())]


@register
class Scale(Broadcasting):
    blocks = ("scale_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        blobs = self.declare_operand("weight", 1, *bottoms)
        if self.param.bias_term:
            blobs.append(Blob("bias", self.operand_shape, self.param.bias_filler, "bias_filler"))
        return blobs

    def reads_bottom(self, index: int) -> Trait | None:
        return None if index == 0 and self.in_place else Trait.VALUES  # Then Caffe keeps a copy.

    def forward(self, x: Tensor, *second: Tensor) -> Tensor:
        factor, *bias = self.operands(second)
        return torch.addcmul(bias[0], x, factor) if bias else x * factor


@register
class Bias(Broadcasting):
    blocks = ("bias_param",)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        return self.declare_operand("bias", 0, *bottoms)

    def forward(self, x: Tensor, *second: Tensor) -> Tensor:
        return x + self.operands(second)[0]


@register
class Parameter(Layer):
    blocks = ("parameter_param",)
    bottom_count = (0, 0)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        return [Blob("weight", tuple(self.param.shape.dim))]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [self.declared[0].shape]

    def lends_gradient(self) -> bool:
        return True

    def forward(self) -> Tensor:
        # A copy, so that a caller's result does not move with later updates.
        return self.blobs()[0].clone()
