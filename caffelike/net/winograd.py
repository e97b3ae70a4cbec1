"""The backward pass of a wide 3 x 3 or 5 x 5 convolution on the CPU, with far fewer products.

It is Winograd's, on tiles of 4 x 4, as in Lavin and Gray (2016). The forward pass stays as it is,
since other rounding there would tip ReLU's zeros and pooling's ties.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.graph.model import Step
from caffelike.layers.convolution import Convolution
from caffelike.runtime import is_traced

_TILE = 4
# By the kernel's side. Numbers that go with the negatives of their inverses round least.
_POINTS = {3: (0, 1, -1, 2, -0.5), 5: (0, 1, -1, 2, -0.5, -2, 0.5)}
# With fewer, the transforms cost more than the products save.
_FEWEST_CHANNELS, _FEWEST_TILES = {(3, 3): 64, (5, 5): 48}, 128
_MOST_PADDING = 1.6  # The area of the tiles over that of the top.
_VALUES_IN_CACHE = 1 << 20


def suits(layer: Convolution, step: Step) -> bool:
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return False  # Direct products are then twice as fast, and the transforms no faster.
    is_dense = layer.stride == layer.dilation == (1, 1) and layer.axis == len(step.bottoms) == 1
    if not (is_dense and layer.kernel in _FEWEST_CHANNELS):
        return False
    items, filters, *sizes = step.tops[0].shape
    tiles = math.prod(_tiles(sizes))
    return (
        min(layer.channels, filters) // layer.param.group >= _FEWEST_CHANNELS[layer.kernel]
        and items * tiles >= _FEWEST_TILES
        and tiles * _TILE**2 <= _MOST_PADDING * math.prod(sizes)
    )


def convolve(step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    [x] = bottoms
    if not (profile(x).cache_bound and x.dtype == torch.float32 and len(x)) or is_traced.get():
        return step.run(bottoms)
    return [_Winograd.apply(x, step.module.weight, step.module.bias, step.module)]


class _Transforms(NamedTuple):
    """From the values of a square to as many as a patch has. A tile depends on one patch."""

    tile: Tensor
    kernel: Tensor
    patch: Tensor


@cache
def _transforms(kernel: int) -> _Transforms:
    def evaluation(terms: int) -> NDArray[np.float64]:
        """From a polynomial's coefficients to its values at the points, and at infinity."""
        return np.vstack([np.vander(_POINTS[kernel], terms, increasing=True), np.eye(terms)[-1]])

    axis = evaluation(_TILE), evaluation(kernel), np.linalg.inv(evaluation(_TILE + kernel - 1)).T
    return _Transforms(*(torch.from_numpy(np.kron(one, one).astype("f4")) for one in axis))


def _tiles(sizes: Sequence[int]) -> list[int]:
    return [-(-size // _TILE) for size in sizes]


def _padded(planes: Tensor, top: int, below: int, left: int, right: int) -> Tensor:
    margins = (left, right, top, below)
    return F.pad(planes, (0, 0, *margins)) if any(margins) else planes


def _transformed(matrix: Tensor, planes: Tensor, groups: int) -> Tensor:
    """From (items, rows, columns, channels) to (values x groups, tiles, a group's channels)."""
    side = math.isqrt(matrix.shape[1])
    grouped: Tensor = planes.unflatten(3, (groups, -1))
    squares = grouped.unfold(1, side, _TILE).unfold(2, side, _TILE).permute(5, 6, 3, 0, 1, 2, 4)
    return (matrix @ squares.reshape(side**2, -1)).view(len(matrix) * groups, -1, grouped.shape[4])


def _joined(patches: Tensor) -> Tensor:
    """Adds (side, side, groups, items, down, across, channels), which overlap, up into planes."""
    groups, items, down, across, channels = patches.shape[2:]
    grid = patches.new_zeros(items, down + 1, _TILE, across + 1, _TILE, groups, channels)
    for row, strip in enumerate(patches.permute(3, 4, 0, 5, 1, 2, 6).split(_TILE, 2)):
        for column, part in enumerate(strip.split(_TILE, 4)):
            rows, columns = slice(row, row + down), slice(column, column + across)
            grid[:, rows, : part.shape[2], columns, : part.shape[4]].add_(part)
    return grid.view(items, (down + 1) * _TILE, (across + 1) * _TILE, -1)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, conv: nn.Conv2d) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        ctx.conv = conv
        ctx.save_for_backward(x, weight)
        return conv.forward(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (top, left), groups = ctx.saved_tensors, ctx.conv.padding, ctx.conv.groups
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        (filters, channels, kernel, _), (height, width) = weight.shape, x.shape[2:]
        side, of = _TILE + kernel - 1, _transforms(kernel)
        down, across = _tiles(gradient.shape[2:])
        below, right = down * _TILE - gradient.shape[2], across * _TILE - gradient.shape[3]
        beyond = (
            down * _TILE + kernel - 1 - height - top,
            across * _TILE + kernel - 1 - width - left,
        )

        x, gradient = x.permute(0, 2, 3, 1), gradient.permute(0, 2, 3, 1)
        kernels = (of.kernel @ weight.view(-1, kernel**2).T).view(-1, filters // groups, channels)
        for_kernels, for_x = torch.zeros_like(kernels), torch.empty_like(x)
        at_once = max(_FEWEST_TILES, _VALUES_IN_CACHE // (side**2 * max(filters, x.shape[3])))
        portions = (whole.split(-(-at_once // (down * across))) for whole in (x, gradient, for_x))
        for planes, pulls, place in zip(*portions, strict=True):
            pulls = _transformed(of.tile, _padded(pulls, 0, below, 0, right), groups)
            if wants_weight:
                planes = _padded(planes, top, beyond[0], left, beyond[1])
                for_kernels.baddbmm_(pulls.mT, _transformed(of.patch, planes, groups))
            if wants_x:
                patches = of.patch.T @ torch.bmm(pulls, kernels).view(side**2, -1)
                joined = _joined(patches.view(side, side, groups, -1, down, across, channels))
                place.copy_(joined[:, top : top + height, left : left + width])
        return (
            for_x.permute(0, 3, 1, 2) if wants_x else None,
            (for_kernels.view(side**2, -1).T @ of.kernel).view_as(weight) if wants_weight else None,
            gradient.sum((0, 1, 2)) if wants_bias else None,
            None,
        )
