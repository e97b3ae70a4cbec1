"""What these single layers need beside torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def reorg(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """YOLO's. It has the shapes of F.pixel_unshuffle, but another order."""
    items, _, height, width = x.shape
    if reverse:
        x = x.reshape(items, stride, stride, -1, height, width).permute(0, 3, 4, 1, 5, 2)
        return x.reshape(items, -1, height * stride, width * stride)
    x = x.reshape(items, -1, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(items, -1, height // stride, width // stride)


def leaky_relu6(x: Tensor, negative_slope: float) -> Tensor:
    return torch.where(x > 0, F.relu6(x), negative_slope * x)


def axpy(a: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """a * x + y, with one a for each channel of each item."""
    return torch.addcmul(y, a.reshape(*x.shape[:2], 1, 1), x)


class CenterLoss(nn.Module):
    """Half the mean squared distance of each item from its class's learned centre."""

    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(classes, width))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        rows = x.reshape(labels.numel(), -1)
        loss: Tensor = PullCentres.apply(rows, self.centres, labels.flatten().long())
        return loss


class PullCentres(torch.autograd.Function):
    """The centres follow the paper's own rule, which takes no account of the loss weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(x, centres, labels)
        return (x - centres[labels]).square().sum() / (2 * x.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, centres, labels = ctx.saved_tensors
        gaps = x - centres[labels]  # Here, so that a second derivative follows them.
        counts = torch.ones_like(centres[:, :1]).index_add_(0, labels, torch.ones_like(gaps[:, :1]))
        pulls = torch.zeros_like(centres).index_add_(0, labels, -gaps)
        return gradient * gaps / gaps.shape[0], pulls / counts, None


def weighted_euclidean_loss(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    squares = (first.flatten() - second.flatten()).square()
    return (weights.detach().flatten() * squares).sum() / (2 * first.shape[0])
