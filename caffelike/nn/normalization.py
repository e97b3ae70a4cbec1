"""Caffe's batch, mean-variance and local response normalisation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.elementwise import with_gradient_of
from caffelike.nn.shaping import with_four_axes


def by_batch(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, like: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the batch's mean and unbiased variance, in the type of `like`."""
    mean, variance = like.new_zeros(x.shape[1]), like.new_zeros(x.shape[1])
    if _has_long_sums(x):
        mean, variance = _moments_by_columns(x.detach())
        y: Tensor = _NormalizeByMoments.apply(x, weight, bias, mean, variance, eps)
        return y, mean, variance / (1 - x.shape[1] / x.numel())
    if x.numel() > x.shape[1]:
        # Momentum 1 leaves the batch's statistics behind.
        y = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, True)
        return y, mean, variance
    # One value per channel, which torch refuses.
    y = x - x if bias is None else x - x + bias.view(x.shape)
    return y, x.detach().flatten().to(mean), variance


def _has_long_sums(x: Tensor) -> bool:
    """Channels-last, torch's CPU kernel adds in float32, and over large maps it is off by 1e-4."""
    is_plain = x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()
    return is_plain and x.ndim == 4 and x.stride(1) == 1 and x.numel() > x.shape[1] << 14


def _moments_by_columns(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, from those of each column of pixels."""
    columns = x.permute(0, 2, 3, 1).flatten(2).flatten(0, 1)
    moments = torch.batch_norm_update_stats(columns, None, None, 0)
    means, variances = (each.view(-1, x.shape[1]) for each in moments)
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)


class _NormalizeByMoments(torch.autograd.Function):
    """The gradient takes the mean and the variance to be those of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
        mean, variance, ctx.eps = rest
        ctx.save_for_backward(x, weight, mean, (variance + ctx.eps).rsqrt())
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, ctx.eps, True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, weight, *moments), wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        backward = torch.ops.aten.native_batch_norm_backward
        found = backward(gradient, x, weight, None, None, *moments, True, ctx.eps, wanted)
        return *found, None, None, None


def stored_statistics(mean_sum: Tensor, variance_sum: Tensor, count: Tensor) -> list[Tensor]:
    """Caffe stores the mean and the variance times a count."""
    share = count.reciprocal().nan_to_num(math.nan, posinf=0, neginf=0)  # 0 for a count of 0.
    return [(mean_sum * share).detach(), (variance_sum * share).detach()]


class BatchStatistics(nn.modules.batchnorm._BatchNorm):
    """torch's tools know a batch normalisation by this base. They would silently skip any other.

    Those that need torch's own running statistics are refused.
    """

    affine = track_running_stats = False

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def extra_repr(self) -> str:
        return ""

    def __getattr__(self, name: str) -> Any:
        if name == "num_features":  # It is the first thing that convert_sync_batchnorm reads.
            raise AttributeError(
                f"{type(self).__name__} keeps Caffe's statistics, so convert_sync_batchnorm cannot "
                "convert it; put one of torch's BatchNorm modules in its place first"
            )
        return super().__getattr__(name)

    def reset_running_stats(self) -> None:
        raise TypeError(
            f"{type(self).__name__} keeps Caffe's statistics, so update_bn cannot reset them; "
            "forward passes in training mode bring them up to date"
        )


class CaffeBatchNorm(BatchStatistics):
    """Keeps decaying sums of the batches' means, of their variances, and of ones.

    With a `group_size`, as in Intel's Caffe, a batch is normalised and counted in groups.
    """

    mean_sum: Tensor
    variance_sum: Tensor
    count: Tensor

    def __init__(self, channels: int, eps: float, decay: float, group_size: int = 0) -> None:
        super().__init__()
        self.eps, self.decay, self.group_size = eps, decay, group_size
        self.register_buffer("mean_sum", torch.zeros(channels))
        self.register_buffer("variance_sum", torch.zeros(channels))
        self.register_buffer("count", torch.zeros(1))

    def forward(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """`weight` and `bias` are those of a Scale layer that is done in the same call."""
        if x.ndim < 2:
            return self.forward(x.reshape(-1, 1)).reshape(x.shape)
        if self.count.dtype in (torch.float16, torch.bfloat16) and self._outgrows_16_bits():
            raise RuntimeError("Caffe's BatchNorm keeps sums that need float32; use torch.autocast")
        if not self.training:
            mean, variance = stored_statistics(self.mean_sum, self.variance_sum, self.count)
            return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)
        if self.group_size and x.shape[0] > self.group_size:
            return torch.cat(
                [self.forward(part, weight, bias) for part in x.split(self.group_size)]
            )
        y, mean, variance = by_batch(x, weight, bias, self.eps, self.count)
        sums = [self.mean_sum.detach(), self.variance_sum.detach(), self.count.detach()]
        torch._foreach_mul_(sums, self.decay)
        torch._foreach_add_(sums[:2], [mean, variance])
        sums[2] += 1
        return y

    def _outgrows_16_bits(self) -> bool:
        """In training the sums would stop growing. Stored ones may have overflowed already."""
        if self.training or torch.compiler.is_compiling():
            return self.training
        return bool((self.mean_sum.isinf() | self.variance_sum.isinf()).any())


class BatchNormNd(nn.BatchNorm1d):
    """For fewer than two axes, or more than five."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.flatten(2) if input.ndim > 2 else input.reshape(-1, 1)
        return super().forward(rows).reshape(input.shape)


def centred_and_spread(x: Tensor, dim: Sequence[int], eps: float) -> tuple[Tensor, Tensor]:
    """Unlike torch's norms, MVN adds eps outside the root. No gradient goes through the spread."""
    x = with_four_axes(x)
    centred = x - x.mean(list(dim), keepdim=True)
    return centred, centred.detach().square().mean(list(dim), keepdim=True).sqrt() + eps


def standardize(x: Tensor, dim: Sequence[int], eps: float, variance: bool = True) -> Tensor:
    centred, spread = centred_and_spread(x, dim, eps)
    if not variance:
        return centred
    # Caffe differentiates the deviation as though eps were part of it.
    squares = with_gradient_of(spread.square(), centred.square().mean(list(dim), keepdim=True))
    return centred / with_gradient_of(spread, squares.sqrt())


def inverse_power(base: Tensor, beta: float) -> Tensor:
    if beta != 0.75:
        return base.pow(-beta)
    root = base.rsqrt()  # Several times faster than a power.
    return root.sqrt() * root


class WithinChannelNorm(nn.Module):
    """Local response normalisation over a square of each channel."""

    k = 1.0

    def __init__(self, size: int, alpha: float, beta: float) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta

    def nearby(self, x: Tensor) -> Tensor:
        """alpha times the mean over each value's neighbourhood."""
        return F.avg_pool2d(F.pad(x, [self.size // 2] * 4), self.size, 1) * self.alpha

    def forward(self, x: Tensor) -> Tensor:
        return x * inverse_power(self.k + self.nearby(x * x), self.beta)
