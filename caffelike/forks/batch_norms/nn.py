"""SegNet's, PSPNet's and NVCaffe's batch normalisation."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caffelike.nn.dense import scale_by
from caffelike.nn.normalization import BatchStatistics, by_batch
from caffelike.nn.shaping import with_four_axes


class SegNetNorm(BatchStatistics):
    """Keeps no statistics. For inference, they have been folded into the weight and bias.

    A second and a third output are the batch's mean and biased variance.
    """

    def __init__(
        self, channels: int, is_folded: bool = False, eps: float = 1e-9, outputs: int = 1
    ) -> None:
        super().__init__()
        self.is_folded, self.eps, self.outputs = is_folded, eps, outputs
        self.weight = nn.Parameter(torch.ones(1, channels, 1, 1))
        self.bias = nn.Parameter(torch.zeros(1, channels, 1, 1))

    def forward(self, x: Tensor) -> Any:
        x, weight, bias = with_four_axes(x), self.weight.view(-1), self.bias.view(-1)
        if self.is_folded:
            return scale_by(x, weight, bias)
        found = by_batch(x, weight, bias, self.eps, weight)
        if self.outputs == 1:
            return found[0]
        y, mean, variance = found
        biased = variance * (1 - x.shape[1] / x.numel())
        return (y, mean.view_as(self.weight), biased.view_as(self.weight))[: self.outputs]


class RunningNorm(BatchStatistics):
    """PSPNet's batch normalisation. Unlike torch's, it averages the biased variance."""

    mean: Tensor
    variance: Tensor

    def __init__(self, shape: Sequence[int], eps: float, decay: float) -> None:
        super().__init__()
        self.eps, self.decay = eps, decay
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.view(-1), self.bias.view(-1)
        mean, variance = self.mean.detach().view(-1), self.variance.detach().view(-1)
        if not self.training:
            return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, self.eps, True)
        y, batch_mean, unbiased = by_batch(x, weight, bias, self.eps, mean)
        batch_variance, share = self.weigh(x, unbiased)
        mean.lerp_(batch_mean, share)
        variance.lerp_(batch_variance, share)
        return y

    def weigh(self, x: Tensor, unbiased: Tensor) -> tuple[Tensor, Tensor]:
        """The variance that is averaged, and the share that this batch gets."""
        return unbiased * (1 - x.shape[1] / x.numel()), unbiased.new_full((), 1 - self.decay)


class NVCaffeNorm(RunningNorm):
    """NVCaffe's averages the unbiased variance, and starts from the first batch's."""

    def __init__(self, shape: Sequence[int], eps: float, decay: float) -> None:
        super().__init__(shape, eps, decay)
        self.register_buffer("count", torch.ones(1))  # Unused, but in its models.

    def weigh(self, x: Tensor, unbiased: Tensor) -> tuple[Tensor, Tensor]:
        return unbiased, torch.where(self.variance.any(), 1 - self.decay, 1).to(unbiased)
