"""Convolutions that torch has no module for."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.dense import shift_by


def sliding_windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A view of (batch, channels, positions..., places in the window...)."""
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), start=2):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x


def overhangs(
    sizes: Sequence[int], kernel: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[int]:
    """Caffe rounds towards zero, so a kernel that is a little too large still gives one value."""
    along = zip(sizes, kernel, padding, dilation, strict=True)
    return [max(0, gap * (length - 1) + 1 - size - 2 * pad) for size, length, pad, gap in along]


def padded(x: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    sides = [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]
    return F.pad(x, sides) if any(sides) else x


def unfold_columns(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    axis: int = 1,
) -> Tensor:
    """F.unfold for any number of axes, with the positions left unflattened."""
    batch, axes = x.shape[:axis], len(kernel)
    x = x.reshape(math.prod(batch), *x.shape[axis:])
    x = padded(x, [0] * axes, overhangs(x.shape[2:], kernel, padding, dilation))
    windows = sliding_windows(padded(x, padding, padding), kernel, stride, dilation)
    order = [0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes)]
    columns = windows.permute(order).flatten(1, 1 + axes)
    return columns.reshape(*batch, *columns.shape[1:])


class ConvNd(nn.Module):
    """Any number of batch axes before `axis`, of spatial axes after it, and of inputs."""

    def __init__(
        self,
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int = 1,
        bias: bool = True,
        transposed: bool = False,
        axis: int = 1,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.transposed, self.axis = groups, transposed, axis
        outputs = weight_shape[1] * groups if transposed else weight_shape[0]
        self.weight = nn.Parameter(torch.zeros(weight_shape))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = []
        for x in inputs:
            batch = x.shape[: self.axis]
            y = self.convolve(x.reshape(math.prod(batch), *x.shape[self.axis :]))
            outputs.append(y.reshape(*batch, *y.shape[1:]))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def convolve(self, x: Tensor) -> Tensor:
        kernel, zeros = self.weight.shape[2:], [0] * len(self.stride)
        if not self.transposed:
            x = padded(x, zeros, overhangs(x.shape[2:], kernel, self.padding, self.dilation))
        if not 1 <= len(kernel) <= 3 or skips_pixels(kernel, self.stride, self.padding):
            return self.by_columns(x)
        geometry = self.stride, self.padding, self.dilation
        return torch.convolution(
            x, self.weight, self.bias, *geometry, self.transposed, zeros, self.groups
        )

    def by_columns(self, x: Tensor) -> Tensor:
        kernel, stride, padding = self.weight.shape[2:], self.stride, self.padding
        weight = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        if self.transposed:  # The mirrored kernel, over the input spread out with zeros.
            sizes = [(size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)]
            spread = x.new_zeros((*x.shape[:2], *sizes))
            spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
            reaches = zip(kernel, self.dilation, padding, strict=True)
            padding = [gap * (length - 1) - pad for length, gap, pad in reaches]
            x, stride = spread, [1] * len(kernel)
            weight = weight.flip(list(range(3, weight.ndim))).transpose(1, 2)
        columns = unfold_columns(x, kernel, stride, padding, self.dilation)
        items, _, *sizes = columns.shape
        y = weight.flatten(2) @ columns.reshape(items, self.groups, -1, math.prod(sizes))
        y = y.reshape(items, -1, *sizes)
        return y if self.bias is None else shift_by(y, self.bias)


def skips_pixels(kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> bool:
    """On few channels, channels-last, oneDNN gets the weight's gradient of such a convolution
    wrong (uxlfoundation/oneDNN issue 6035)."""
    return math.prod(kernel) == 1 < math.prod(stride) and not any(padding)
