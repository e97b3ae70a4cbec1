"""Plain functions of each value, and sums of many."""

import math

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.activations import Activation
from caffelike.layers.base import Found, Layer, Trait, canonical_axis, register


@register
class AbsVal(Layer):
    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class Shifted(Activation):
    """A function of shift + scale * x."""

    def argument(self, x: Tensor) -> Tensor:
        x = x if self.param.scale == 1 else x * self.param.scale
        return x if self.param.shift == 0 else x + self.param.shift

    def log_of_base(self) -> float:
        base = self.param.base
        require(base == -1 or 0 < base < math.inf, f"{self.blocks[0]}.base must be positive, or -1")
        return 1 if base == -1 else math.log(base)

    def chain(self, slope: Tensor, found: Found) -> list[Tensor]:
        """In place, Caffe writes the slope over the incoming gradient before it multiplies."""
        return [slope * (slope if self.in_place else found.gradients[0])]


@register
class Power(Shifted):
    blocks = ("power_param",)

    @property
    def _is_constant(self) -> bool:
        return bool(self.param.power * self.param.scale == 0)

    def reads_bottom(self, index: int) -> Trait | None:
        if self._is_constant or (self.param.power == 1 and not self.in_place):
            return None
        return Trait.EVERY_VALUE

    def reads_top(self) -> Trait | None:
        return None if self._is_constant or self.param.power in (1, 2) else Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        base = torch.full_like(x, self.param.shift) if self._is_constant else self.argument(x)
        return base if self.param.power == 1 else base.pow(self.param.power)

    def backward(self, found: Found) -> list[Tensor]:
        base, power = self.argument(found.bottoms[0]), self.param.power
        lowered = (
            base.pow(power - 1) if power in (1, 2) else torch.where(base == 0, 0, found.top / base)
        )
        return self.chain(power * self.param.scale * lowered, found)


@register
class Exp(Shifted):
    blocks = ("exp_param",)

    def configure(self) -> None:
        self.rate = self.log_of_base()

    def reads_top(self) -> Trait | None:
        return Trait.POSITIVE_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return torch.exp(self.argument(x) * self.rate)

    def backward(self, found: Found) -> list[Tensor]:
        return [found.gradients[0] * found.top * (self.rate * self.param.scale)]


@register
class Log(Shifted):
    blocks = ("log_param",)

    def configure(self) -> None:
        self.rate = self.log_of_base()
        require(self.rate, "log_param.base cannot be 1")

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE

    def forward(self, x: Tensor) -> Tensor:
        return torch.log(self.argument(x)) / self.rate

    def backward(self, found: Found) -> list[Tensor]:
        return self.chain(self.param.scale / self.rate / self.argument(found.bottoms[0]), found)


@register
class Threshold(Activation):
    blocks = ("threshold_param",)

    def has_gradient(self, bottom: int) -> bool:
        return False

    def forward(self, x: Tensor) -> Tensor:
        return x.gt(self.param.threshold).to(x.dtype)


@register
class Clip(Activation):
    blocks = ("clip_param",)

    def configure(self) -> None:
        require(self.param.IsInitialized(), "clip_param needs both min and max")
        require(self.param.min <= self.param.max, "clip_param.min must not be above max")

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def forward(self, x: Tensor) -> Tensor:
        # Caffe passes gradients on the bounds. Whether clamp does depends on torch's version.
        clipped = x.detach().clamp(self.param.min, self.param.max)
        return torch.where(clipped == x, x, clipped)


@register
class Reduction(Layer):
    """Over all axes from `axis` on."""

    blocks = ("reduction_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return [bottoms[0][: canonical_axis(self.param.axis, bottoms[0], "reduction_param.axis")]]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if self.param.operation in (self.param.ASUM, self.param.SUMSQ) else None

    def forward(self, x: Tensor) -> Tensor:
        param, rows = self.param, x.flatten(self.param.axis)
        if param.operation == param.ASUM:
            rows = rows.abs()
        elif param.operation == param.SUMSQ:
            rows = rows.square()
        result = rows.mean(-1) if param.operation == param.MEAN else rows.sum(-1)
        return result if param.coeff == 1 else result * float(param.coeff)
