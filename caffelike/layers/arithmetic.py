"""Plain functions of each value, and sums of many."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.activations import Activation
from caffelike.layers.base import Content, Layer, Reads, SavedTensors, canonical_axis
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn.elementwise import (
    affine,
    clip_between,
    exponential,
    is_above,
    logarithm,
    power_of,
    reduction,
)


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

    def lower_with_base(self, function: Callable[..., Tensor]) -> Op:
        base = None if self.param.base == -1 else self.param.base
        return Op(function, base=base, scale=self.param.scale, shift=self.param.shift)

    def log_of_base(self) -> float:
        base = self.param.base
        require(base == -1 or 0 < base < math.inf, f"{self.blocks[0]}.base must be positive, or -1")
        return 1 if base == -1 else math.log(base)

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


class Exp(Shifted):
    suits_onnxruntime = False  # It overflows, and later nodes would drop the NaN that follows.
    reads = Reads(top=Content.POSITIVE_VALUES)

    def configure(self) -> None:
        self.rate = self.log_of_base()

    def lower(self, *bottoms: Shape) -> Op:
        return self.lower_with_base(exponential)

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        return [saved.gradients[0] * saved.top * (self.rate * self.param.scale)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        return g.op("Exp", x * (self.param.scale * self.rate) + self.param.shift * self.rate)


class Log(Shifted):
    suits_onnxruntime = False  # Later nodes would drop its NaN.
    needs_positive = True
    reads = Reads(Content.EVERY_VALUE)

    def configure(self) -> None:
        self.rate = self.log_of_base()
        require(self.rate, "log_param.base cannot be 1")

    def lower(self, *bottoms: Shape) -> Op:
        return self.lower_with_base(logarithm)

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


class Reduction(Layer):
    """Over all axes from `axis` on."""

    def configure(self) -> None:
        if self.param.operation in (self.param.ASUM, self.param.SUMSQ):
            self.reads = Reads(Content.VALUES)

    def top_shapes(self, shape: Shape) -> list[Shape]:
        return [shape[: canonical_axis(self.param.axis, shape, "reduction_param.axis")]]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        operation = param.ReductionOp.Name(param.operation)
        return Op(reduction, operation, axis=param.axis, coefficient=param.coeff)

    def onnx(self, g: Writer, x: Wire) -> Wire:
        param = self.param
        kind = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}
        name = "Reduce" + kind[param.ReductionOp.Name(param.operation)]
        return g.reduce(name, x, range(x.rank)[param.axis :], keep=False) * float(param.coeff)
