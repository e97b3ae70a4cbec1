"""Local response normalisation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.errors import require
from caffelike.formats.blobs import Shape
from caffelike.layers.base import Content, Layer, Reads, SavedTensors, require_images
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op, is_tracing
from caffelike.nn.normalization import WithinChannelNorm, inverse_power
from caffelike.randomness.generators import Randomness
from caffelike.runtime import is_traced

_VALUES_IN_CACHE = 600_000
_CUDNN_MAX_SIZE = 16


class LRN(Layer):
    modules_read = (nn.LocalResponseNorm,)

    def configure(self) -> None:
        require(self.param.local_size % 2 == 1, "lrn_param.local_size must be odd")
        self.across: bool = self.param.norm_region == self.param.ACROSS_CHANNELS
        self.k: float = self.param.k if self.across else 1.0
        self.runs_in_place = not self.across
        self.reads = Reads(Content.EVERY_VALUE, top=Content.VALUES if self.across else None)

    def ignored_fields(self) -> list[str]:
        unused = not self.across and self.param.k != 1
        return super().ignored_fields() + (["outside GPU mode, lrn_param.k"] if unused else [])

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        [shape] = bottoms
        require_images(shape)
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        options = {"alpha": param.alpha, "beta": param.beta}
        if self.across:
            return Op(nn.LocalResponseNorm, param.local_size, **options, k=param.k)
        return Op(WithinChannelNorm, param.local_size, **options)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        return {
            "local_size": module.size,
            "alpha": module.alpha,
            "beta": module.beta,
            "k": module.k,
        }

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        param = self.param
        fits_cudnn = param.engine != param.CAFFE and param.local_size <= _CUDNN_MAX_SIZE
        self.uses_cudnn = randomness.gpu_mode and fits_cudnn
        lrn = (FusedLRN if self.across else FusedWithinChannelNorm)(*op.args, **op.kwargs)
        lrn.k = self.k = param.k if self.across or self.uses_cudnn else 1.0
        return lrn

    def backward(self, saved: SavedTensors) -> list[Tensor]:
        [gradient], [x], lrn = saved.gradients, saved.bottoms, saved.module
        # cuDNN computes everything again from the bottom, where Caffe's own code keeps it.
        base = lrn.base(x if self.uses_cudnn else saved.original)
        factor = lrn.factor(base)
        if self.uses_cudnn and self.spec.top == self.spec.bottom:
            return [lrn.gradient_in_place(x, gradient, factor, x * factor / base)]
        y = saved.top if self.across and not self.uses_cudnn else x * factor
        return [lrn.gradient(x, gradient * factor, gradient * y / base)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        param, size = self.param, self.param.local_size
        if self.across and min(param.alpha, param.beta) > 0:  # Runtimes refuse the rest.
            return g.op("LRN", x, size=size, alpha=param.alpha, beta=param.beta, bias=param.k)
        window = [size, 1, 1] if self.across else [size, size]
        squares = g.op("Mul", x, x)
        means = g.op(
            "AveragePool",
            g.op("Unsqueeze", squares, [1]) if self.across else squares,
            kernel_shape=window,
            pads=[length // 2 for length in window] * 2,
            count_include_pad=1,
        )
        means = g.op("Squeeze", means, [1]) if self.across else means
        return x * g.op("Pow", means * param.alpha + self.k, -param.beta)


class _Fused(nn.Module):
    """LRN in under half the passes over memory that autograd would need."""

    k: float
    beta: float
    nearby: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.plain(input) if is_tracing() else _LocalResponse.apply(self, input)
        return y

    def plain(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x)
        return y

    def base(self, x: Tensor) -> Tensor:
        return self.nearby(x * x).add_(self.k)

    def factor(self, base: Tensor) -> Tensor:
        """On a GPU, one power costs less than the three passes over memory of its roots."""
        return inverse_power(base, self.beta) if profile(base).cache_bound else base.pow(-self.beta)

    def gradient(self, x: Tensor, direct: Tensor, pulls: Tensor) -> Tensor:
        """Takes the top's gradient times the factor, which it spends, and times top / base."""
        return direct.addcmul_(self.nearby(pulls), x, value=-2 * self.beta)


class FusedWithinChannelNorm(_Fused, WithinChannelNorm):
    def gradient_in_place(self, x: Tensor, gradient: Tensor, factor: Tensor, by: Tensor) -> Tensor:
        """cuDNN goes pixel by pixel, and so reads the gradients that it has written over.

        The pixels on one slanting line are out of each other's reach, so they go together.
        """
        (height, width), reach = x.shape[2:], self.size // 2
        result, share = gradient * factor, x * (-2 * self.beta * self.alpha / self.size**2)
        pulls, slant = F.pad(gradient * by, [reach] * 4), reach + 1
        windows = pulls.unfold(2, self.size, 1).unfold(3, self.size, 1)
        for line in range(slant * (height - 1) + width):
            first, last = max(0, (line - width) // slant + 1), min(height - 1, line // slant)
            rows = torch.arange(first, last + 1, device=x.device)
            columns = line - slant * rows
            at = ..., rows, columns
            result[at] += share[at] * windows[:, :, rows, columns].sum((-2, -1))
            pulls[..., rows + reach, columns + reach] = result[at] * by[at]
        return result


class FusedLRN(_Fused, nn.LocalResponseNorm):
    def nearby(self, x: Tensor) -> Tensor:
        """Both ways sum neighbouring channels far faster than torch's own module does."""
        share, reach, channels = self.alpha / self.size, self.size // 2, x.shape[1]
        if not profile(x).cache_bound:
            band = x.new_full((channels, channels), share).tril(reach).triu(-reach)
            return F.conv2d(x, band[:, :, None, None])
        sums = x * share
        for gap in range(1, min(reach + 1, channels)):
            sums[:, gap:].add_(x[:, :-gap], alpha=share)
            sums[:, :-gap].add_(x[:, gap:], alpha=share)
        return sums


class _LocalResponse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lrn: _Fused, bottom: Tensor) -> Tensor:
        ctx.lrn = lrn
        if profile(bottom).cache_bound:  # The base is cheaper to compute again than to store.
            ctx.save_for_backward(bottom)
            return _in_portions(lambda x: lrn.factor(lrn.base(x)).mul_(x), bottom)
        base = lrn.base(bottom)
        ctx.save_for_backward(bottom, base)
        return lrn.factor(base).mul_(bottom)

    @staticmethod
    def backward(ctx: Any, top_gradient: Tensor) -> tuple[None, Tensor]:
        lrn: _Fused = ctx.lrn
        if torch.is_grad_enabled():  # The gradient will be differentiated in turn.
            x = ctx.saved_tensors[0]
            return None, torch.autograd.grad(lrn.plain(x), x, top_gradient, create_graph=True)[0]

        def pass_down(gradient: Tensor, x: Tensor, base: Tensor | None = None) -> Tensor:
            base = lrn.base(x) if base is None else base
            direct = lrn.factor(base).mul_(gradient)
            return lrn.gradient(x, direct, (direct * x).div_(base))

        return None, _in_portions(pass_down, top_gradient, *ctx.saved_tensors)


def _in_portions(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """On the CPU, a few items at a time, so that what lies between stays in the cache."""
    bottom = batches[-1]  # The result takes its layout.
    if not profile(bottom).cache_bound or bottom.numel() <= _VALUES_IN_CACHE or is_traced.get():
        return function(*batches)
    result, items = torch.empty_like(bottom), max(1, _VALUES_IN_CACHE // bottom[0].numel())
    for place, *portions in zip(*(batch.split(items) for batch in (result, *batches)), strict=True):
        place.copy_(function(*portions))
    return result
