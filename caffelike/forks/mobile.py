"""Layers of the mobile nets, SENet, YOLO and face recognition."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.activations import Activation
from caffelike.layers.base import Blob, Layer, Trait, canonical_axis, listed, register
from caffelike.layers.convolution import Convolution
from caffelike.layers.indices import IndexGuard
from caffelike.layers.point import Point


@register
class ConvolutionDepthwise(Convolution):
    """A filter for each channel, whatever num_output and group say."""

    def configure(self) -> None:
        require(len(self.spec.top) == len(self.spec.bottom), "give one top for each bottom")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        require(len(bottoms[0]) == 4, f"it needs images, not {describe(bottoms[0])}")
        self.param.num_output = self.param.group = bottoms[0][1]
        return super().declare(*bottoms)


@register
class DepthwiseConvolution(Convolution):
    """A grouped convolution under another name."""


@register
class ReLU6(Activation):
    blocks = ("relu6_param",)

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def in_place_keeps(self) -> set[Trait]:
        return set() if self.param.negative_slope else set(Trait) - {Trait.EVERY_VALUE}

    def forward(self, x: Tensor) -> Tensor:
        slope = self.param.negative_slope
        return torch.where(x > 0, F.relu6(x), slope * x) if slope else F.relu6(x)


@register
class ShuffleChannel(Layer):
    blocks = ("shuffle_channel_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], groups = bottoms, self.param.group
        require(
            len(shape) > 1 and groups and shape[1] % groups == 0,
            f"shuffle_channel_param.group {groups} must divide the channels of {describe(shape)}",
        )
        return [shape]

    def forward(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (self.param.group, -1)).transpose(1, 2).flatten(1, 2)


@register
class Axpy(Layer):
    """a * x + y, with one a for each channel of each item."""

    bottom_count = (3, 3)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        a, x, y = bottoms
        require(
            len(x) == 4 and x == y and a[:2] == x[:2] and math.prod(a[2:]) == 1,
            f"it takes N x C factors and two blobs of N x C x H x W, not {listed(bottoms)}",
        )
        return [x]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES if index < 2 else None

    def forward(self, a: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return torch.addcmul(y, a.reshape(*x.shape[:2], 1, 1), x)


@register
class Reorg(Layer):
    """YOLO's. Forwards, it has the shapes of space-to-depth, but an order of its own."""

    blocks = ("reorg_param",)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape], step = bottoms, self.param.stride
        require(len(shape) == 4 and step, "it needs images, and a reorg_param.stride")
        items, channels, height, width = shape
        require(
            channels % step**2 == 0 and (self.param.reverse or height % step == width % step == 0),
            f"reorg_param.stride {step} does not divide a bottom that is {describe(shape)}",
        )
        spread = (items, channels // step**2, height * step, width * step)
        gathered = (items, channels * step**2, height // step, width // step)
        self.shape = spread if self.param.reverse else gathered
        return [self.shape]

    def forward(self, x: Tensor) -> Tensor:
        (items, _, height, width), step = x.shape, self.param.stride
        if self.param.reverse:
            y = x.reshape(items, step, step, -1, height, width).permute(0, 3, 4, 1, 5, 2)
        else:
            y = x.reshape(items, -1, height, step, width, step).permute(0, 3, 5, 1, 2, 4)
        return y.reshape(self.shape)


@register
class CenterLoss(Layer):
    """Half the mean squared distance of each item from a learned centre of its class."""

    blocks = ("center_loss_param",)
    gradient_note = "the centres follow a rule of their own"
    bottom_count = (2, 2)
    is_loss = True

    def configure(self) -> None:
        require(self.param.num_output > 0, "center_loss_param.num_output must be positive")
        self.guard = IndexGuard("label", "classes; check center_loss_param.num_output")

    def declare(self, *bottoms: Shape) -> list[Blob]:
        axis = canonical_axis(self.param.axis, bottoms[0], "center_loss_param.axis")
        shape = (self.param.num_output, math.prod(bottoms[0][axis:]))
        return [Blob("centres", shape, self.param.center_filler, "center_filler")]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        width = self.declared[0].shape[1]
        require(
            math.prod(bottoms[0]) == width * math.prod(bottoms[1]),
            f"it takes {width} values for each label, not {listed(bottoms)}",
        )
        return [()]

    def has_gradient(self, bottom: int) -> bool:
        return bottom == 0

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        [centres] = self.blobs()
        indices = self.guard.admit(labels.flatten().long(), len(centres))
        loss: Tensor = _Centred.apply(x.reshape(len(indices), -1), centres, indices)
        return loss

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        [centres], labels = self.blobs(), bottoms[1].flatten().long()
        x = bottoms[0].reshape(len(labels), -1)
        loss = (x - point.hold(centres)[labels]).square().sum() / (2 * len(x))
        pull = (point.hold(x) - centres[labels]).square().sum(1) / (1 + labels.bincount()[labels])
        return [loss + pull.sum() / (2 * point.gradients[0])]

    def verify(self) -> None:
        self.guard.verify()


class _Centred(torch.autograd.Function):
    """The centres follow the paper's own rule, which takes no account of the loss weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
        gaps = x - centres[labels]
        ctx.save_for_backward(gaps, centres, labels)
        return gaps.square().sum() / (2 * len(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gaps, centres, labels = ctx.saved_tensors
        counts = gaps.new_ones(len(centres), 1).index_add_(0, labels, gaps.new_ones(len(gaps), 1))
        pulls = torch.zeros_like(centres).index_add_(0, labels, -gaps)
        return gradient * gaps / len(gaps), pulls / counts, None
