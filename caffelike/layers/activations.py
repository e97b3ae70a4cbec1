"""Non-linearities."""

from collections.abc import Set
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import FillerParameter
from caffelike.layers.base import (
    Blob,
    Content,
    Layer,
    Reads,
    SavedTensors,
    canonical_axis,
    require_channels,
)
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.elementwise import swish


class Activation(Layer):
    """Maps a blob to another of the same shape."""

    runs_in_place = True


class ReLU(Activation):
    modules_read = (nn.ReLU, nn.LeakyReLU)
    suits_bfloat16 = True
    reads = Reads(Content.SIGN)
    in_place_keeps: Set[Content] = frozenset({Content.POSITIVE_VALUES})

    def configure(self) -> None:
        slope = self.param.negative_slope
        if slope == 0:
            self.in_place_keeps = set(Content) - {Content.EVERY_VALUE}
        elif slope > 0:
            self.in_place_keeps = {Content.POSITIVE_VALUES, Content.SIGN}

    def lower(self, *bottoms: Shape) -> Op:
        slope = self.param.negative_slope
        return Op(nn.LeakyReLU, slope) if slope else Op(nn.ReLU)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {"negative_slope": module.negative_slope} if type(module) is nn.LeakyReLU else {}

    def onnx(self, g: Writer, x: Wire) -> Wire:
        slope = self.param.negative_slope
        return g.op("LeakyRelu", x, alpha=slope) if slope else g.op("Relu", x)


class PReLU(Activation):
    modules_read = (nn.PReLU,)
    in_place_keeps = frozenset({Content.POSITIVE_VALUES})

    def configure(self) -> None:
        if not self.in_place:  # In place, Caffe keeps a copy.
            self.reads = Reads(Content.VALUES)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param = self.param
        filler = param.filler if param.HasField("filler") else FillerParameter(value=0.25)
        return [Blob("weight", () if param.channel_shared else bottoms[0][1:2], filler)]

    def top_shapes(self, shape: Shape) -> list[Shape]:
        require(len(shape) >= 2, "it needs a channel axis")
        if slopes := self.declared[0].shape:
            require_channels(shape, *slopes)
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.PReLU, *self.declared[0].shape)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {"channel_shared": module.weight.numel() == 1}

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("PRelu", x, *g.weights(slope=g.blobs[0].reshape(-1, *[1] * (x.rank - 2))))


class ELU(Activation):
    modules_read = (nn.ELU,)
    reads = Reads(Content.SIGN, top=Content.VALUES)

    def configure(self) -> None:
        if self.param.alpha >= 0:
            self.in_place_keeps = {Content.POSITIVE_VALUES, Content.SIGN}

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.ELU, alpha=self.param.alpha)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {"alpha": module.alpha}

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        slope = torch.where(saved.bottoms[0] > 0, 1, self.param.alpha + saved.top)
        return [saved.gradients[0] * slope]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.elu(x, self.param.alpha)


class Sigmoid(Activation):
    modules_read = (nn.Sigmoid,)
    reads = Reads(top=Content.POSITIVE_VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Sigmoid)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        return [saved.gradients[0] * saved.top * (1 - saved.top)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        if g.keeps_tails:  # onnxruntime's own is off by up to 1e-7, so it loses small results.
            return g.op("Div", 1, g.op("Exp", g.op("Neg", x)) + 1)
        return g.op("Sigmoid", x)


class TanH(Activation):
    modules_read = (nn.Tanh,)
    reads = Reads(top=Content.VALUES)
    in_place_keeps = frozenset({Content.SIGN})

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Tanh)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        return [saved.gradients[0] * (1 - saved.top * saved.top)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Tanh", x)


class Swish(Activation):
    modules_read = (nn.SiLU,)
    reads = Reads(top=Content.VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.SiLU) if self.param.beta == 1 else Op(swish, beta=self.param.beta)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        scaled, gate = self.param.beta * saved.top, torch.sigmoid(self.param.beta * saved.original)
        return [saved.gradients[0] * (scaled + gate * (1 - scaled))]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        beta = self.param.beta
        return x / (g.op("Exp", x * -beta) + 1) if g.keeps_tails else x * g.op("Sigmoid", x * beta)


class BNLL(Activation):
    modules_read = (nn.Softplus,)
    reads = Reads(Content.VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Softplus)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Softplus", x)


class Softmax(Activation):
    modules_read = (nn.Softmax,)
    reads = Reads(top=Content.POSITIVE_VALUES)

    def top_shapes(self, shape: Shape) -> list[Shape]:
        canonical_axis(self.param.axis, shape, "softmax_param.axis")
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(nn.Softmax, dim=self.param.axis)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {"axis": module.dim}

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        [gradient], y = saved.gradients, saved.top
        return [y * (gradient - (gradient * y).sum(self.param.axis, keepdim=True))]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        axis, order = self.param.axis % x.rank, list(range(x.rank))
        if g.opset >= 13 or axis == x.rank - 1:
            return g.op("Softmax", x, axis=axis)
        # The older operator spans all axes from its own on.
        order[axis], order[-1] = order[-1], axis
        last = g.op("Softmax", g.op("Transpose", x, perm=order), axis=x.rank - 1)
        return g.op("Transpose", last, perm=order)
