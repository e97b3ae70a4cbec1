"""Caffe's pooling, where torch's differs or has a wrong gradient."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.nn.convolution import sliding_windows


class Windows:
    """Where pooling's windows lie on a plane of `sizes`."""

    def __init__(
        self,
        sizes: Sequence[int],
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool = True,
    ) -> None:
        self.sizes, self.kernel, self.stride = sizes, list(kernel), list(stride)
        self.padding, self.ceil_mode = padding, ceil_mode
        self.counts: list[int] = []
        # How far the last window reaches beyond the plane. Negative if it ends before.
        self.beyond: list[int] = []
        for size, length, step, pad in zip(sizes, kernel, stride, padding, strict=True):
            last = (size + 2 * pad - length + (step - 1 if ceil_mode else 0)) // step
            if any(padding) and last * step >= size + pad:
                last -= 1
            self.counts.append(last + 1)
            self.beyond.append(last * step + length - pad - size)

    def pad(self, x: Tensor, value: float = 0) -> Tensor:
        """So that the windows cover the plane exactly."""
        sides = [self.padding[1], self.beyond[1], self.padding[0], self.beyond[0]]
        return F.pad(x, sides, value=value) if max(sides) > 0 else x

    def remainders(self, axis: int, device: torch.device) -> Tensor:
        """From each window's start to the end of the plane."""
        starts = torch.arange(self.counts[axis], device=device) * self.stride[axis]
        return self.sizes[axis] + self.padding[axis] - starts


class CaffePool2d(nn.Module):
    """Without a kernel, the window is the whole plane."""

    def __init__(
        self,
        kernel: Sequence[int] | None = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        ceil_mode: bool = True,
    ) -> None:
        super().__init__()
        self.kernel, self.stride, self.padding, self.ceil_mode = kernel, stride, padding, ceil_mode

    def windows(self, x: Tensor) -> Windows:
        sizes = x.shape[2:]
        return Windows(sizes, self.kernel or sizes, self.stride, self.padding, self.ceil_mode)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x, self.windows(x))

    def pool(self, x: Tensor, windows: Windows) -> Tensor:
        raise NotImplementedError


class CaffeAvgPool2d(CaffePool2d):
    """The divisor counts the padding, but not what hangs over beyond it.

    nn.AvgPool2d does too, but its gradient is wrong for a window that is padded (on CUDA,
    channels-last; pytorch issue 188344) or hangs over (under torch.compile; issue 198119).
    """

    def pool(self, x: Tensor, windows: Windows) -> Tensor:
        x, kernel, padding = windows.pad(x), windows.kernel, windows.padding
        if windows.beyond[0] <= padding[0] and windows.beyond[1] <= padding[1]:
            return F.avg_pool2d(x, kernel, windows.stride)
        rows, columns = (
            (windows.remainders(axis, x.device) + padding[axis]).clamp(1, kernel[axis])
            for axis in (0, 1)
        )
        sums = F.avg_pool2d(x, kernel, windows.stride, divisor_override=1)
        return sums / torch.outer(rows, columns)


class CaffeMaxPool2d(CaffePool2d):
    """Takes any padding, and keeps a last window that holds no value, which gives 0."""

    def pool(self, x: Tensor, windows: Windows) -> Tensor:
        return self.find(x, windows)[0]

    def find(self, x: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
        """The maxima, and where each lies in its plane, or else -1."""
        planes, (top, left) = windows.pad(x, -math.inf), windows.padding
        maxima, found = F.max_pool2d_with_indices(planes, windows.kernel, windows.stride)
        places = (found // planes.shape[3] - top) * x.shape[3] + found % planes.shape[3] - left
        rows, columns = (windows.remainders(axis, x.device) <= 0 for axis in (0, 1))
        is_empty = rows[:, None] | columns
        return maxima.masked_fill(is_empty, 0), places.masked_fill(is_empty, -1).to(x.dtype)


class MaxPoolWithMask(CaffeMaxPool2d):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return self.find(x, self.windows(x))


class StochasticPool2d(CaffePool2d):
    """Draws one value of each window, as likely as it is large; in evaluation, their mean."""

    fill_uniform: Callable[[Tensor], Tensor] = staticmethod(Tensor.uniform_)

    def pool(self, x: Tensor, windows: Windows) -> Tensor:
        values = sliding_windows(windows.pad(x), windows.kernel, windows.stride, (1, 1)).flatten(4)
        if not self.training:
            sums = values.sum(4)
            return values.square().sum(4) / torch.where(sums > 0, sums, math.inf)
        running = values.detach().cumsum(4)
        fractions = self.fill_uniform(x.new_empty(values.shape[:4]))
        reached = running >= fractions[..., None] * running[..., -1:]
        return values.gather(4, reached.byte().argmax(4, keepdim=True))[..., 0]


def pyramid_windows(sizes: Sequence[int], level: int) -> Windows:
    """About 2**level windows a side. They are padded to fit, not stretched."""
    bins = 2**level
    kernel = [(size + bins - 1) // bins for size in sizes]
    return Windows(sizes, kernel, kernel, [(-size % bins + 1) // 2 for size in sizes])


class PyramidPool(nn.Module):
    def __init__(self, method: CaffePool2d, height: int) -> None:
        super().__init__()
        self.method, self.height = method, height

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.method.pool(x, pyramid_windows(x.shape[2:], n)) for n in range(self.height)]
        if self.height == 1:
            return levels[0]
        return torch.cat([level.flatten(1) for level in levels], 1)
