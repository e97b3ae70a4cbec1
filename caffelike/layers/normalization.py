"""BatchNorm, MVN and LRN."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe
from caffelike.layers.base import Blob, Found, Layer, Trait, four_axes, register, with_gradient_of
from caffelike.layers.point import Point
from caffelike.randomness.generators import Randomness
from caffelike.runtime import is_traced

_VALUES_IN_CACHE = 600_000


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

    def forward(
        self, x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        """`weight` and `bias` are those of a Scale layer that is done in the same call."""
        if x.ndim < 2:
            return self.forward(x.reshape(-1, 1)).reshape(x.shape)
        eps = self.param.eps
        mean_sum, variance_sum, count = sums = self.blobs()
        if self.uses_stored:
            share = torch.where(count == 0, 0, 1 / count)
            mean, variance = mean_sum * share, variance_sum * share
            return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, True)
        mean, variance = torch.zeros_like(mean_sum), torch.zeros_like(variance_sum)
        if x.numel() > self.channels:
            # Momentum 1 leaves the batch's mean and unbiased variance behind.
            y = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, True)
        else:  # One value per channel, which torch refuses.
            y, mean = x - x if bias is None else x - x + bias.view(x.shape), x.detach().flatten()
        torch._foreach_mul_(sums, self.param.moving_average_fraction)
        torch._foreach_add_(sums[:2], [mean.to(mean_sum), variance])
        count += 1
        return y


def _channels(shape: Shape) -> int:
    return shape[1] if len(shape) > 1 else 1


@register
class MVN(Layer):
    blocks = ("mvn_param",)
    gradient_note = "Caffe differentiates the deviation as though eps were part of it"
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
        return centred / with_gradient_of(divisor, self._mean(centred * centred.detach() / divisor))

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        centred, divisor = self._centre(bottoms[0])
        if not self.param.normalize_variance:
            return [centred]
        return [centred / point.scale_gradient(divisor, 1 - self.param.eps / divisor)]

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
        # Both ways sum neighbouring channels far faster than torch's own LRN does.
        if profile(x).cache_bound:
            share: float = alpha / size
            sums = x * share
            for gap in range(1, min(size // 2 + 1, x.shape[1])):
                sums[:, gap:].add_(x[:, :-gap], alpha=share)
                sums[:, :-gap].add_(x[:, gap:], alpha=share)
            return sums
        if len(self.band) != x.shape[1]:
            with torch.inference_mode(False):  # It outlives this pass.
                full = self.band.new_full((x.shape[1], x.shape[1]), alpha / size)
                self.band = full.tril(size // 2).triu(-(size // 2))[:, :, None, None]
        return F.conv2d(x, self.band)

    def _base(self, x: Tensor) -> Tensor:
        return self._nearby(x * x).add_(self.param.k if self.across else 1)

    def _factor(self, base: Tensor) -> Tensor:
        if self.param.beta != 0.75:
            return base.pow(-self.param.beta)
        root = base.rsqrt()  # Several times faster than a power.
        return root.sqrt().mul_(root)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = _LocalResponse.apply(self, x)
        return y

    def backward(self, found: Found) -> list[Tensor]:
        [gradient], [x], base = found.gradients, found.bottoms, self._base(found.original)
        factor = self._factor(base)
        y = found.top if self.across else x * factor
        return [self._gradient(gradient, x, factor, y / base)]

    def _gradient(self, gradient: Tensor, x: Tensor, factor: Tensor, y_by_base: Tensor) -> Tensor:
        """Spends `y_by_base`."""
        pulls = self._nearby(y_by_base.mul_(gradient)).mul_(x).mul_(-2 * self.param.beta)
        return pulls.addcmul_(gradient, factor)


class _LocalResponse(torch.autograd.Function):
    """Half the passes over memory that autograd would need, and only the bottom is kept."""

    @staticmethod
    def forward(ctx: Any, layer: LRN, bottom: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(bottom)
        return _in_portions(lambda x: layer._factor(layer._base(x)).mul_(x), bottom)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, top_gradient: Tensor) -> tuple[None, Tensor]:
        layer: LRN = ctx.layer

        def pass_down(x: Tensor, gradient: Tensor) -> Tensor:
            base = layer._base(x)
            factor = layer._factor(base)
            return layer._gradient(gradient, x, factor, (x * factor).div_(base))

        return None, _in_portions(pass_down, *ctx.saved_tensors, top_gradient)


def _in_portions(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """On the CPU, a few items at a time, so that what lies between stays in the cache."""
    first = batches[0]
    if not profile(first).cache_bound or first.numel() <= _VALUES_IN_CACHE or is_traced.get():
        return function(*batches)
    result, items = torch.empty_like(first), max(1, _VALUES_IN_CACHE // first[0].numel())
    for place, *portions in zip(*(batch.split(items) for batch in (result, *batches)), strict=True):
        place.copy_(function(*portions))
    return result
