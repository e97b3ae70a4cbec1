"""Layers that map each value by itself, which Caffe calls neuron layers, and Softmax."""

import math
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
from caffelike.nn.elementwise import (
    affine,
    clip_between,
    exponential,
    is_above,
    logarithm,
    power_of,
    swish,
)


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


class AbsVal(Layer):
    reads = Reads(Content.VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(torch.abs)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Abs", x)


class Shifted(Activation):
    """A function of shift + scale * x."""

    def argument(self, x: Tensor) -> Tensor:
        return affine(x, self.param.scale, self.param.shift)

    def chain(self, slope: Tensor, saved: SavedTensors) -> list[Tensor]:
        """In place, Caffe writes the slope over the incoming gradient before it multiplies."""
        return [slope * (slope if self.in_place else saved.gradients[0])]


class Power(Shifted):
    modules_read = (nn.Identity,)  # With its defaults, it is the one such layer that runs in place.

    def configure(self) -> None:
        self.needs_positive = self.param.power % 1 != 0
        self.suits_onnxruntime = self.param.power >= 0 and not self.needs_positive
        if self.param.power * self.param.scale != 0:  # Otherwise it is constant.
            bottom = None if self.param.power == 1 and not self.in_place else Content.EVERY_VALUE
            self.reads = Reads(bottom, top=None if self.param.power in (1, 2) else Content.VALUES)

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        return Op(power_of, power=param.power, scale=param.scale, shift=param.shift)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        base, power = self.argument(saved.bottoms[0]), self.param.power
        lowered = (
            base.pow(power - 1) if power in (1, 2) else torch.where(base == 0, 0, saved.top / base)
        )
        return self.chain(power * self.param.scale * lowered, saved)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        base = x * self.param.scale + self.param.shift
        return base if self.param.power == 1 else g.op("Pow", base, self.param.power)


class WithBase(Shifted):
    suits_onnxruntime = False  # Later nodes would drop the NaN of a logarithm or an overflow.

    def configure(self) -> None:
        base = self.param.base
        require(base == -1 or 0 < base < math.inf, f"{self.blocks[0]}.base must be positive, or -1")
        self.rate = 1 if base == -1 else math.log(base)

    def lower(self, *bottoms: Shape) -> Op:
        function = exponential if isinstance(self, Exp) else logarithm
        base = None if self.param.base == -1 else self.param.base
        return Op(function, base=base, scale=self.param.scale, shift=self.param.shift)


class Exp(WithBase):
    reads = Reads(top=Content.POSITIVE_VALUES)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        return [saved.gradients[0] * saved.top * (self.rate * self.param.scale)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Exp", x * (self.param.scale * self.rate) + self.param.shift * self.rate)


class Log(WithBase):
    needs_positive = True
    reads = Reads(Content.EVERY_VALUE)

    def configure(self) -> None:
        super().configure()
        require(self.rate, "log_param.base cannot be 1")

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        return self.chain(self.param.scale / self.rate / self.argument(saved.bottoms[0]), saved)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Log", x * self.param.scale + self.param.shift) * (1 / self.rate)


class Threshold(Activation):
    chooses = True
    gradient_count = 0

    def lower(self, *bottoms: Shape) -> Op:
        return Op(is_above, self.param.threshold)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.cast(g.op("Greater", x, self.param.threshold))


class Clip(Activation):
    reads = Reads(Content.VALUES)

    def configure(self) -> None:
        require(self.param.IsInitialized(), "clip_param needs both min and max")
        require(self.param.min <= self.param.max, "clip_param.min must not be above max")

    def lower(self, *bottoms: Shape) -> Op:
        return Op(clip_between, self.param.min, self.param.max)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Clip", x, self.param.min, self.param.max)
