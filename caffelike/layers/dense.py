"""Weights applied across a blob."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.devices import wants_channels_last
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import Blob, Content, Layer, Reads, canonical_axis, weight_and_bias
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import INT64, Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn import dense
from caffelike.nn.dense import BiasedEmbedding, Learned, TransposedLinear


class InnerProduct(Layer):
    modules_read = (nn.Linear, TransposedLinear)
    has_spare_top = suits_bfloat16 = True
    reads = Reads(Content.VALUES)
    positive_fields = ("num_output",)

    def _axis(self, shape: Shape) -> int:
        return canonical_axis(self.param.axis, shape, "inner_product_param.axis")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.inputs = math.prod(bottoms[0][self._axis(bottoms[0]) :])
        shape = (self.param.num_output, self.inputs)
        blobs = weight_and_bias(self.param, shape[::-1] if self.param.transpose else shape)
        is_shared = any(spec.name for spec in self.spec.param[:1])
        blobs[0].transposed_in_port = self.param.transpose and not is_shared
        return blobs

    def top_shapes(self, shape: Shape) -> list[Shape]:
        axis, inputs = self._axis(shape), self.inputs
        require(math.prod(shape[axis:]) == inputs, f"the weights need {inputs} values per item")
        return [(*shape[:axis], self.param.num_output)]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 2 * self.inputs * math.prod(tops[0])

    def lower(self, *bottoms: Shape) -> Op:
        op = self._linear(TransposedLinear if self.param.transpose else nn.Linear)
        return op.after(Op(Tensor.flatten, self.param.axis))

    def lower_for_port(self, *bottoms: Shape) -> Op:
        is_shared_transposed = self.param.transpose and not self.declared[0].transposed_in_port
        op = self._linear(TransposedLinear if is_shared_transposed else nn.Linear)
        axis = self._axis(bottoms[0])
        return op if axis == len(bottoms[0]) - 1 else op.after(Op(Tensor.flatten, axis))

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        is_transposed = isinstance(module, TransposedLinear)
        return {
            "num_output": module.weight.shape[int(is_transposed)],
            "bias_term": None if module.bias is not None else False,
            "axis": None if len(bottom) == 2 else len(bottom) - 1,
            "transpose": is_transposed or None,
        }

    def _linear(self, kind: type[nn.Module]) -> Op:
        return Op(kind, self.inputs, self.param.num_output, bias=self.param.bias_term)

    def arrange(self, bottom: Tensor) -> Tensor:
        is_image = bottom.ndim == 4 and not bottom.is_contiguous()
        if is_image and bottom.requires_grad and wants_channels_last(bottom):
            # Left flat, the gradient would make the layers below convert larger tensors.
            bottom.register_hook(partial(Tensor.contiguous, memory_format=torch.channels_last))
        return bottom

    def onnx(self, g: Writer, x: Wire) -> Wire:
        weight, turned = g.blobs[0], self.param.transpose
        factor, bias = g.absorbed_into_bias()
        if factor is not None:
            weight = weight * (factor if turned else factor[:, None])
        axis = self.param.axis % x.rank
        rows = g.flatten(x, 1) if axis == 1 else g.op("Flatten", x, axis=axis)
        y = g.op("Gemm", rows, *g.weights(weight=weight, bias=bias), transB=int(not turned))
        return y if axis == 1 else g.reshape(y, [*g.lengths(x, 0, axis), self.param.num_output])


class Embed(Layer):
    reads = Reads(Content.VALUES)
    gradient_count = 0
    positive_fields = ("num_output", "input_dim")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        return weight_and_bias(self.param, (self.param.input_dim, self.param.num_output))

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [(*bottoms[0], self.param.num_output)]

    def lower(self, *bottoms: Shape) -> Op:
        kind = BiasedEmbedding if self.param.bias_term else nn.Embedding
        return Op(kind, *self.declared[0].shape).after(Op(Tensor.long))

    def indices(self, *bottoms: Shape) -> Indices:
        of = "rows of the table; check embed_param.input_dim"
        return Indices(0, self.param.input_dim, "index", of)

    def onnx(self, g: Writer, indices: Wire) -> Wire:
        weight, *bias = g.blobs
        rows = g.op("Gather", *g.weights(weight=weight), g.cast(indices, INT64))
        return rows + g.weights(bias=bias[0])[0] if bias else rows


class Broadcasting(Layer):
    """Applies an operand, learned or a second bottom, whose first axis meets `axis`.

    That is unlike broadcasting in torch, which aligns the last axes.
    """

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

    def top_shapes(self, shape: Shape, second: Shape | None = None) -> list[Shape]:
        operand = self.operand_shape if second is None else second
        axis = self._axis(shape) if operand else 0
        require(
            shape[axis : axis + len(operand)] == operand,
            f"the operand is {describe(operand)}, which does not fit {self.blocks[0]}.axis {axis}",
        )
        fits_bias = operand == self.operand_shape or not self.declared
        require(fits_bias, f"the operand must be {describe(self.operand_shape)}, as the bias is")
        return [shape]

    def first_axis(self, shape: Shape) -> int:
        return self._axis(shape) if self.operand_shape else 0

    def holding(self, kind: type[nn.Module], shape: Shape, **options: bool) -> Op:
        """A module with blobs of the operand's shape."""
        size = self.operand_shape[0] if len(self.operand_shape) == 1 else self.operand_shape
        return Op(kind, size, axis=self.first_axis(shape), **options)

    def onnx(self, g: Writer, x: Wire, *others: Wire) -> Wire:
        """Caffe aligns the operand's first axis, and ONNX its last."""
        shape = self.operand_shape
        added = list(range(len(shape), x.rank - self.first_axis(x.shape))) if shape else []
        operands = [g.op("Unsqueeze", other, added) if added else other for other in others]
        for blob, tensor in zip(self.declared, g.blobs, strict=True):
            operands += g.weights(**{blob.name: tensor.reshape(shape + (1,) * len(added))})
        return x + operands[0] if isinstance(self, Bias) else sum(operands[1:], x * operands[0])


class Scale(Broadcasting):
    modules_read = (dense.Scale,)
    has_spare_top = suits_bfloat16 = True

    def configure(self) -> None:
        # In place, Caffe keeps a copy of the first bottom.
        self.reads = Reads(Content.VALUES, except_bottom=0 if self.in_place else None)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        blobs = self.declare_operand("weight", 1, *bottoms)
        if self.param.bias_term:
            blobs.append(Blob("bias", self.operand_shape, self.param.bias_filler, "bias_filler"))
        return blobs

    def lower(self, *bottoms: Shape) -> Op:
        if len(bottoms) == 1:
            return self.holding(dense.Scale, bottoms[0], bias=self.param.bias_term)
        if self.param.bias_term:
            return self.holding(dense.Bias, bottoms[0])
        return Op(dense.scale_by, axis=self.first_axis(bottoms[0]))

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {
            "axis": module.axis,
            "num_axes": module.weight.ndim,
            "bias_term": module.bias is not None,
        }

    def scales_channels(self, shape: Shape) -> bool:
        """Whether it has a learned factor for each channel of such a bottom."""
        is_learned = len(self.spec.bottom) == len(self.operand_shape) == 1
        return is_learned and len(shape) > 1 and self._axis(shape) == 1

    def channel_map(self, blobs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return blobs[0], blobs[1] if self.param.bias_term else torch.zeros_like(blobs[0])


class Bias(Broadcasting):
    def declare(self, *bottoms: Shape) -> list[Blob]:
        return self.declare_operand("bias", 0, *bottoms)

    def lower(self, *bottoms: Shape) -> Op:
        if len(bottoms) == 1:
            return self.holding(dense.Bias, bottoms[0])
        return Op(dense.shift_by, axis=self.first_axis(bottoms[0]))


class Parameter(Layer):
    bottom_count = (0, 0)
    lends_gradient = True

    def declare(self, *bottoms: Shape) -> list[Blob]:
        return [Blob("weight", tuple(self.param.shape.dim))]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [self.declared[0].shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Learned, self.declared[0].shape)

    def lower_for_port(self, *bottoms: Shape) -> Op:
        return Op(nn.Parameter, Op(torch.zeros, self.declared[0].shape))

    def onnx(self, g: Writer) -> Wire:
        return g.op("Identity", *g.weights(weight=g.blobs[0]))
