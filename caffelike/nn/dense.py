"""Weights that are applied across a tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def align(operand: Tensor, x: Tensor, axis: int) -> Tensor:
    """Caffe broadcasts an operand from `axis` on, where torch aligns the last axes."""
    return operand.reshape(list(operand.shape) + [1] * (x.ndim - axis - operand.ndim))


def scale_by(x: Tensor, factor: Tensor, bias: Tensor | None = None, axis: int = 1) -> Tensor:
    factor = align(factor, x, axis)
    return x * factor if bias is None else torch.addcmul(align(bias, x, axis), x, factor)


def shift_by(x: Tensor, bias: Tensor, axis: int = 1) -> Tensor:
    return x + align(bias, x, axis)


class Scale(nn.Module):
    """Multiplies by learned factors, and may add a bias."""

    def __init__(self, shape: int | Sequence[int], axis: int = 1, bias: bool = False) -> None:
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return scale_by(x, self.weight, self.bias, self.axis)


class Bias(nn.Module):
    """Adds a learned bias, after multiplying by `factor` if that is given."""

    def __init__(self, shape: int | Sequence[int], axis: int = 1) -> None:
        super().__init__()
        self.axis = axis
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, factor: Tensor | None = None) -> Tensor:
        if factor is None:
            return shift_by(x, self.bias, self.axis)
        return scale_by(x, factor, self.bias, self.axis)


class TransposedLinear(nn.Module):
    """Holds its weight as (in, out), so that it can share an nn.Linear's."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(in_features, out_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class BiasedEmbedding(nn.Module):
    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(num_embeddings, embedding_dim))
        self.bias = nn.Parameter(torch.zeros(embedding_dim))

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight) + self.bias


class Learned(nn.Module):
    """Gives a copy of its weight, so that a caller's result does not move with later updates."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self) -> Tensor:
        return self.weight.clone()


class Constant(nn.Module):
    """Gives a tensor for each shape, full of its value."""

    placement: Tensor

    def __init__(self, shapes: Sequence[Sequence[int]], values: Sequence[float]) -> None:
        super().__init__()
        self.shapes, self.values = shapes, values
        self.register_buffer("placement", torch.empty(0), persistent=False)

    def forward(self) -> Tensor | tuple[Tensor, ...]:
        pairs = zip(self.shapes, self.values, strict=True)
        tensors = [self.placement.new_full(shape, value) for shape, value in pairs]
        return tuple(tensors) if len(tensors) > 1 else tensors[0]
