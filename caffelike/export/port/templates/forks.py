"""The layers of Caffe's forks, but for those that deal in boxes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.export.port.templates.layers import align


class Normalize(nn.Module):
    """To unit length over some axes, and then scaled by learned factors."""

    def __init__(self, shape: Sequence[int], dim: Sequence[int], eps: float):
        super().__init__()
        self.dim, self.eps = dim, eps
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        lengths = torch.sqrt(x.square().sum(list(self.dim), keepdim=True) + self.eps)
        return x / lengths * align(self.weight, x, 1)


def shuffle_channels(x: Tensor, groups: int) -> Tensor:
    return torch.unflatten(x, 1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def reorg(x: Tensor, stride: int, reverse: bool = False) -> Tensor:
    """YOLO's. It has the shapes of F.pixel_unshuffle, but another order."""
    items, _, height, width = x.shape
    if reverse:
        x = x.reshape(items, stride, stride, -1, height, width)
        x = x.permute(0, 3, 4, 1, 5, 2)
        return x.reshape(items, -1, height * stride, width * stride)
    x = x.reshape(items, -1, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
    return x.reshape(items, -1, height // stride, width // stride)


def unpool(x: Tensor, mask: Tensor, size: Sequence[int]) -> Tensor:
    """Put each value at the place in its plane that the mask names."""
    planes = x.new_zeros(*x.shape[:2], size[0] * size[1])
    planes = planes.scatter(2, mask.flatten(2).long(), x.flatten(2))
    return planes.reshape(*x.shape[:2], *size)


def zoomed(x: Tensor, zoom: int = 1, shrink: int = 1) -> Tensor:
    """The factors apply to the gaps between pixels, so that the corners stay."""
    size = [(length - 1) // shrink * zoom + 1 for length in x.shape[2:]]
    return F.interpolate(x, size, mode="bilinear", align_corners=True)


def by_batch(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalise each channel by the batch's own statistics."""
    if x.numel() == x.shape[1]:  # One value per channel, which torch refuses.
        return x - x + bias.reshape(x.shape)
    return F.batch_norm(x, None, None, weight.view(-1), bias.view(-1), True, eps=eps)


class SegNetNorm(nn.Module):
    """Keeps no statistics, and so uses the batch's in evaluation too."""

    def __init__(self, channels: int):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return by_batch(x, self.weight, self.bias, 1e-9)


class RunningNorm(nn.Module):
    """PSPNet's batch normalisation. Unlike torch's, it averages the biased variance."""

    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int], eps: float, decay: float):
        super().__init__()
        self.eps, self.decay = eps, decay
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            self.track(x.detach().transpose(0, 1).flatten(1))
            return by_batch(x, self.weight, self.bias, self.eps)
        blobs = (self.mean, self.variance, self.weight, self.bias)
        mean, variance, weight, bias = (blob.view(-1) for blob in blobs)
        return F.batch_norm(x, mean, variance, weight, bias, eps=self.eps)

    def track(self, channels: Tensor) -> None:
        self.mean.view(-1).lerp_(channels.mean(1), 1 - self.decay)
        self.variance.view(-1).lerp_(channels.var(1, correction=0), 1 - self.decay)


class NVCaffeNorm(RunningNorm):
    """NVCaffe's averages the unbiased variance, and starts from the first batch's."""

    def __init__(self, shape: Sequence[int], eps: float, decay: float):
        super().__init__(shape, eps, decay)
        self.register_buffer("count", torch.ones(1))  # Unused, but in its models.

    def track(self, channels: Tensor) -> None:
        share = torch.where(self.variance.any(), 1 - self.decay, 1).to(channels)
        variance = channels.var(1, correction=int(channels.shape[1] > 1))
        self.mean.lerp_(channels.mean(1), share)
        self.variance.lerp_(variance, share)


def smooth_l1_loss(
    found: Tensor,
    wanted: Tensor,
    inside: Tensor | None = None,
    outside: Tensor | None = None,
    sigma: float = 1,
) -> Tensor:
    """`inside` weighs the differences, and `outside` the terms."""
    errors = found.flatten() - wanted.flatten()
    errors = errors if inside is None else errors * inside.detach().flatten()
    zeros = torch.zeros_like(errors)
    terms = F.smooth_l1_loss(errors, zeros, reduction="none", beta=sigma**-2)
    terms = terms if outside is None else terms * outside.detach().flatten()
    return terms.sum() / len(found)


class PullCentres(torch.autograd.Function):
    """The centres get the paper's update as gradient, whatever the loss weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
        gaps = x - centres[labels]
        members = F.one_hot(labels, len(centres)).T.to(x)
        pulls = -(members @ gaps) / (1 + members.sum(1, keepdim=True))
        ctx.save_for_backward(gaps, pulls)
        return gaps.square().sum() / (2 * len(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        gaps, pulls = ctx.saved_tensors
        return gradient * gaps / len(gaps), pulls, None


class CenterLoss(nn.Module):
    """Half the mean squared distance of each item from its class's learned centre."""

    def __init__(self, classes: int, width: int):
        super().__init__()
        self.centres = nn.Parameter(torch.zeros(classes, width))

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        rows, indices = x.reshape(labels.numel(), -1), labels.flatten().long()
        loss: Tensor = PullCentres.apply(rows, self.centres, indices)  # type: ignore[no-untyped-call]
        return loss
