"""Windows that slide over a blob's spatial axes, and the three ways to pool them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.errors import require
from caffelike.formats.blobs import Shape, describe


def sliding(x: Tensor, kernel: Shape, stride: Shape, dilation: Shape) -> Tensor:
    """A view of (batch, channels, positions..., places in the window...)."""
    for axis, (size, step, gap) in enumerate(zip(kernel, stride, dilation, strict=True), start=2):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    return x


@dataclass(frozen=True)
class Windows:
    """The windows along one axis."""

    size: int
    kernel: int
    stride: int
    pad: int
    count: int

    @property
    def padding(self) -> tuple[int, int]:
        """Before and after the input, so that the windows cover it exactly. Negative crops."""
        return self.pad, (self.count - 1) * self.stride + self.kernel - self.pad - self.size

    @property
    def suits_torch(self) -> bool:
        """torch limits the padding to half a kernel, and drops a last window that is empty."""
        return 2 * self.pad <= self.kernel and (self.count - 1) * self.stride < self.size + self.pad

    @property
    def is_even(self) -> bool:
        """No window hangs over beyond the padding."""
        return self.padding[1] <= self.pad

    def starts(self, device: torch.device) -> Tensor:
        return torch.arange(self.count, device=device) * self.stride - self.pad

    def lengths(self, device: torch.device) -> Tensor:
        """The divisor of an average counts padding, but not what hangs over beyond it."""
        return (self.size + self.pad - self.starts(device)).clamp(1, self.kernel)


class Grid:
    """Pooling windows over the planes of a blob of a given shape."""

    def __init__(
        self, shape: Shape, kernel: Shape, stride: Shape, pad: Shape, rounds_up: bool = True
    ) -> None:
        self.kernel, self.stride, self.pad, self.rounds_up = kernel, stride, pad, rounds_up
        self.rows, self.columns = map(self._windows, shape[2:], kernel, stride, pad)
        require(
            min(self.rows.count, self.columns.count) > 0,
            f"pooling_param.kernel_size {describe(kernel)} is too large "
            f"for a bottom that is {describe(shape)}",
        )
        self.top_shape: Shape = (*shape[:2], self.rows.count, self.columns.count)
        self.suits_torch = self.rows.suits_torch and self.columns.suits_torch
        self.padding = self.columns.padding + self.rows.padding

    def _windows(self, size: int, kernel: int, stride: int, pad: int) -> Windows:
        rounded = math.ceil if self.rounds_up else math.floor
        count = rounded((size + 2 * pad - kernel) / stride) + 1
        if any(self.pad) and (count - 1) * stride >= size + pad:
            count -= 1
        return Windows(size, kernel, stride, pad, count)

    def average(self, x: Tensor) -> Tensor:
        if self.top_shape[2:] == (1, 1) and x.shape[2:] == self.kernel and not any(self.pad):
            return x.mean((2, 3), keepdim=True)
        # torch's gradient is wrong for a window that is padded (CUDA, channels-last; pytorch
        # issue 188344) or hangs over (Inductor; 198119), so it never sees one.
        if max(self.padding) <= 0:
            return F.avg_pool2d(x, self.kernel, self.stride)
        if self.rows.is_even and self.columns.is_even:
            return F.avg_pool2d(F.pad(x, self.padding), self.kernel, self.stride)
        sums = F.avg_pool2d(F.pad(x, self.padding), self.kernel, self.stride, divisor_override=1)
        return sums / torch.outer(self.rows.lengths(x.device), self.columns.lengths(x.device))

    def maximum(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The maxima, and where each lies in its plane. An empty window gives 0 and -1."""
        if self.suits_torch:
            return F.max_pool2d_with_indices(
                x, self.kernel, self.stride, self.pad, ceil_mode=self.rounds_up
            )
        rows, columns = self.rows, self.columns
        padded = F.pad(x, self.padding, value=-math.inf)
        maxima, found = F.max_pool2d_with_indices(padded, self.kernel, self.stride)
        row, column = found // padded.shape[3] - rows.pad, found % padded.shape[3] - columns.pad
        empty = (rows.starts(x.device) >= rows.size)[:, None] | (
            columns.starts(x.device) >= columns.size
        )
        return maxima.masked_fill(empty, 0), (row * columns.size + column).masked_fill(empty, -1)

    def _contents(self, x: Tensor) -> Tensor:
        return sliding(F.pad(x, self.padding), self.kernel, self.stride, (1, 1)).flatten(4)

    def sample(self, x: Tensor, fractions: Tensor) -> Tensor:
        """One value of each window, as likely as it is large, given a uniform draw for each."""
        contents = self._contents(x)
        running = contents.detach().cumsum(4)
        reached = running >= fractions[..., None] * running[..., -1:]
        return contents.gather(4, reached.byte().argmax(4, keepdim=True))[..., 0]

    def expectation(self, x: Tensor) -> Tensor:
        """What `sample` gives on average."""
        contents = self._contents(x)
        sums = contents.sum(4)
        return contents.square().sum(4) / torch.where(sums > 0, sums, math.inf)
