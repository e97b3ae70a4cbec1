"""Functions of each value, and of the values in one place of several tensors."""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    """For the layers whose gradient in Caffe is not quite the derivative of their result."""
    return value.detach() + (stand_in - stand_in.detach())


def affine(x: Tensor, scale: float = 1, shift: float = 0) -> Tensor:
    x = x if scale == 1 else x * scale
    return x if shift == 0 else x + shift


def power_of(x: Tensor, power: float = 1, scale: float = 1, shift: float = 0) -> Tensor:
    base = torch.full_like(x, shift) if power * scale == 0 else affine(x, scale, shift)
    return base if power == 1 else base.pow(power)


def exponential(x: Tensor, base: float | None = None, scale: float = 1, shift: float = 0) -> Tensor:
    return affine(affine(x, scale, shift), 1 if base is None else math.log(base)).exp()


def logarithm(x: Tensor, base: float | None = None, scale: float = 1, shift: float = 0) -> Tensor:
    natural = affine(x, scale, shift).log()
    return natural if base is None else natural / math.log(base)


def swish(x: Tensor, beta: float) -> Tensor:
    return x * torch.sigmoid(beta * x)


def is_above(x: Tensor, threshold: float) -> Tensor:
    return x.gt(threshold).to(x.dtype)


def clip_between(x: Tensor, low: float, high: float) -> Tensor:
    """Passes gradients on the bounds too, which clamp does only in some versions of torch."""
    clipped = x.detach().clamp(low, high)
    return torch.where(clipped == x, x, clipped)


def weighted_sum(first: Tensor, *others: Tensor, coefficients: Sequence[float] = ()) -> Tensor:
    factors = coefficients or [1] * (1 + len(others))
    total = affine(first, factors[0])
    for other, factor in zip(others, factors[1:], strict=True):
        total = torch.add(total, other, alpha=factor)
    return total


def product(first: Tensor, *others: Tensor) -> Tensor:
    return reduce(torch.mul, others, first)


def largest_of(first: Tensor, second: Tensor, *others: Tensor) -> Tensor:
    """A tie's whole gradient goes to the second, or else to the earliest. torch would split it."""
    best = torch.where(first > second, first, second)
    for other in others:
        best = torch.where(other > best, other, best)
    return best


def reduction(x: Tensor, operation: str, axis: int = 0, coefficient: float = 1) -> Tensor:
    """Over all axes from `axis` on."""
    rows = x.flatten(axis)
    if operation == "ASUM":
        rows = rows.abs()
    elif operation == "SUMSQ":
        rows = rows.square()
    return affine(rows.mean(-1) if operation == "MEAN" else rows.sum(-1), coefficient)
