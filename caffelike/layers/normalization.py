"""BatchNorm, MVN and LRN."""

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Blob, Found, Layer, Trait, four_axes, register, with_gradient_of
from caffelike.runtime import Randomness


@register
class BatchNorm(Layer):
    """Its blobs are decaying sums of the batch means, of the variances, and of ones."""

    blocks = ("batch_norm_param",)
    runs_in_place = True

    def configure(self) -> None:
        require(self.param.eps >= 0, "batch_norm_param.eps must not be negative")
        require(
            all(param.lr_mult == 0 for param in self.spec.param),
            "BatchNorm's statistics cannot be learned: each param needs lr_mult: 0",
        )
        for _ in range(len(self.spec.param), 3):
            self.spec.param.add(lr_mult=0)

    def declare(self, *bottoms: Shape) -> list[Blob]:
        self.channels = _channels(bottoms[0])
        return [
            Blob("mean_sum", (self.channels,), statistic=True),
            Blob("variance_sum", (self.channels,), statistic=True),
            Blob("count", (1,), statistic=True),
        ]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require(
            _channels(bottoms[0]) == self.channels,
            f"the bottom is {describe(bottoms[0])}, but must have {self.channels} channels",
        )
        return [bottoms[0]]

    @property
    def uses_stored(self) -> bool:
        pinned = self.param.HasField("use_global_stats")
        return bool(self.param.use_global_stats) if pinned else not self.in_train_phase

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 2:
            return self.forward(x.reshape(-1, 1)).reshape(x.shape)
        param = self.param
        mean_sum, variance_sum, count = self.blobs()
        if self.uses_stored:
            share = torch.where(count == 0, 0, 1 / count)
            return self._normalise(x, mean_sum * share, variance_sum * share, measure=False)
        mean, variance = torch.zeros_like(mean_sum), torch.zeros_like(variance_sum)
        if x.numel() > self.channels:
            y = self._normalise(x, mean, variance, measure=True)
        else:  # One value per channel, which torch refuses.
            y, mean = x - x, x.detach().flatten()
        sums = [mean_sum, variance_sum, count]
        torch._foreach_mul_(sums, param.moving_average_fraction)
        torch._foreach_add_(sums[:2], [mean, variance])
        count += 1
        return y

    def _normalise(self, x: Tensor, mean: Tensor, variance: Tensor, *, measure: bool) -> Tensor:
        """With `measure`, momentum 1 leaves the batch's mean and unbiased variance behind."""
        return torch.batch_norm(x, None, None, mean, variance, measure, 1.0, self.param.eps, True)


def _channels(shape: Shape) -> int:
    return shape[1] if len(shape) > 1 else 1


@register
class MVN(Layer):
    blocks = ("mvn_param",)
    runs_in_place = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        self.shape = four_axes(bottoms[0])
        return [self.shape]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE if self.in_place and self.param.normalize_variance else None

    def reads_top(self) -> Trait | None:
        return Trait.EVERY_VALUE if self.param.normalize_variance else None

    def _mean(self, x: Tensor) -> Tensor:
        return x.mean((1, 2, 3) if self.param.across_channels else (2, 3), keepdim=True)

    def _centre(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The centred values, and their deviation plus eps, through which no gradient goes."""
        x = x.reshape(self.shape)
        centred = x - self._mean(x)
        return centred, self._mean(centred.detach().square()).sqrt() + self.param.eps

    def forward(self, x: Tensor) -> Tensor:
        centred, divisor = self._centre(x)
        if not self.param.normalize_variance:
            return centred
        # Caffe differentiates the deviation as though eps were part of it.
        return centred / with_gradient_of(divisor, self._mean(centred * centred.detach() / divisor))

    def backward(self, found: Found) -> list[Tensor]:
        [gradient], y = found.gradients, found.top
        along_y = y * self._mean(gradient * y)
        if self.in_place:  # Caffe has by now written over the gradient that it means to read.
            means = self._mean(along_y)
            result = -2 * (along_y + means * (y.numel() // means.numel()))
        else:
            result = gradient - self._mean(gradient) - along_y
        return [(result / self._centre(found.original)[1]).reshape(found.original.shape)]


@register
class LRN(Layer):
    blocks = ("lrn_param",)
    band: Tensor

    def configure(self) -> None:
        require(self.param.local_size % 2 == 1, "lrn_param.local_size must be odd")
        self.across: bool = self.param.norm_region == self.param.ACROSS_CHANNELS
        self.runs_in_place = not self.across

    def ignored_fields(self) -> list[str]:
        unused = not self.across and self.param.k != 1
        return super().ignored_fields() + (["lrn_param.k"] if unused else [])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require(len(shape) == 4, f"the bottom must have four axes, but is {describe(shape)}")
        return [shape]

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE

    def reads_top(self) -> Trait | None:
        return Trait.VALUES if self.across else None

    def start(self, randomness: Randomness, device: torch.device) -> None:
        self.register_buffer("band", torch.empty(0, device=device), persistent=False)

    def _nearby(self, x: Tensor) -> Tensor:
        """alpha times the mean over each value's neighbourhood."""
        size, alpha = self.param.local_size, self.param.alpha
        if not self.across:
            return F.avg_pool2d(F.pad(x, [size // 2] * 4), size, 1) * float(alpha)
        # A banded matrix sums neighbouring channels far faster than torch's own LRN does.
        if len(self.band) != x.shape[1]:
            with torch.inference_mode(False):  # It outlives this pass.
                full = self.band.new_full((x.shape[1], x.shape[1]), alpha / size)
                self.band = full.tril(size // 2).triu(-(size // 2))[:, :, None, None]
        return F.conv2d(x, self.band)

    def _base(self, x: Tensor) -> Tensor:
        return self._nearby(x * x).add_(self.param.k if self.across else 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self._base(x).pow(-self.param.beta)

    def backward(self, found: Found) -> list[Tensor]:
        [gradient], [x], beta = found.gradients, found.bottoms, self.param.beta
        base = self._base(found.original)
        factor = base.pow(-beta)
        y = found.top if self.across else x * factor
        return [gradient * factor - 2 * beta * x * self._nearby(gradient * y / base)]
