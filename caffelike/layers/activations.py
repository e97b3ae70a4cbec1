"""Layers that map a blob to another of the same shape."""

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Layer, Trait, canonical_axis, register
from caffelike.runtime import Randomness


class Activation(Layer):
    runs_in_place = True


@register
class ReLU(Activation):
    blocks = ("relu_param",)

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return Trait.SIGN, None

    def in_place_keeps(self) -> set[Trait]:
        slope = self.param.negative_slope
        if slope == 0:
            return set(Trait)
        return {Trait.POSITIVE_VALUES, Trait.SIGN} if slope > 0 else {Trait.POSITIVE_VALUES}

    def forward(self, x: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return F.leaky_relu(x, slope) if slope else F.relu(x)


@register
class Sigmoid(Activation):
    blocks = ("sigmoid_param",)

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return None, Trait.POSITIVE_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(x)


@register
class TanH(Activation):
    blocks = ("tanh_param",)

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return None, Trait.VALUES

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.SIGN}

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh(x)


@register
class Softmax(Activation):
    blocks = ("softmax_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        canonical_axis(self.param.axis, bottoms[0], "softmax_param.axis")
        return [bottoms[0]]

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        return None, Trait.POSITIVE_VALUES

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.param.axis)


@register
class Dropout(Activation):
    blocks = ("dropout_param",)

    def configure(self) -> None:
        self.kept: float = 1 - self.param.dropout_ratio
        require(0 < self.kept <= 1, "dropout_param.dropout_ratio must be at least 0 and below 1")

    def in_place_keeps(self) -> set[Trait]:
        return {Trait.SIGN} if self.in_train_phase and self.kept < 1 else set(Trait)

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.randomness = randomness

    def forward(self, x: Tensor) -> Tensor:
        if not self.in_train_phase:
            return x
        return (x * self.randomness.keep_mask(x, self.kept)).mul_(1 / self.kept)
