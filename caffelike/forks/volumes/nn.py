"""C3D's convolution and pooling, over (items, channels, time, height, width)."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class C3DConv(nn.Module):
    """nn.Conv3d or nn.ConvTranspose3d, with a bias of five axes."""

    def __init__(
        self,
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        bias: bool = True,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.transposed = stride, padding, transposed
        self.weight = nn.Parameter(torch.zeros(weight_shape))
        outputs = weight_shape[1 if transposed else 0]
        self.bias = nn.Parameter(torch.zeros(1, 1, 1, 1, outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        convolve = F.conv_transpose3d if self.transposed else F.conv3d
        bias = None if self.bias is None else self.bias.flatten()
        return convolve(x, self.weight, bias, self.stride, self.padding)


def filled_up(x: Tensor, kernel: Sequence[int], stride: Sequence[int], value: float = 0) -> Tensor:
    """So that the last window along each axis is whole."""
    along = zip(x.shape[2:], kernel, stride, strict=True)
    ends = [(length - size) % step for size, length, step in along]
    return F.pad(x, [0, ends[2], 0, ends[1], 0, ends[0]], value=value) if any(ends) else x


class MaxOfTies(torch.autograd.Function):
    """Each value that equals its window's maximum gets the whole gradient, as in still frames."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: list[int], stride: list[int]) -> Tensor:
        maxima: Tensor = F.max_pool3d(x, kernel, stride)
        ctx.save_for_backward(x, maxima)
        ctx.kernel, ctx.stride = kernel, stride
        return maxima

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x, maxima = ctx.saved_tensors
        result = torch.zeros_like(x)
        for offsets in itertools.product(*map(range, ctx.kernel)):
            along = zip(offsets, maxima.shape[2:], ctx.stride, strict=True)
            places: Any = (..., *(slice(at, at + count * step, step) for at, count, step in along))
            result[places].addcmul_(gradient, x[places] == maxima)
        return result, None, None


def c3d_max_pool(x: Tensor, kernel: Sequence[int], stride: Sequence[int]) -> Tensor:
    whole = filled_up(x, kernel, stride, -math.inf)
    maxima: Tensor = MaxOfTies.apply(whole, list(kernel), list(stride))
    return maxima


def c3d_avg_pool(x: Tensor, kernel: Sequence[int], stride: Sequence[int], pad: int = 0) -> Tensor:
    """Time is not padded. The divisor counts the padding, but not what hangs over beyond it."""
    x = F.pad(x, [pad] * 4) if pad else x
    means, shares = (
        F.avg_pool3d(filled_up(values, kernel, stride), list(kernel), list(stride))
        for values in (x, x.new_ones(1, 1, *x.shape[2:]))
    )
    return means / shares
