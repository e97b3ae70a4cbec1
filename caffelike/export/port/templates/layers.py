"""Layers that torch has no equal of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def align(operand: Tensor, x: Tensor, axis: int) -> Tensor:
    """Caffe broadcasts an operand from `axis` on, where torch aligns the last axes."""
    return operand.reshape(operand.shape + (1,) * (x.ndim - axis - operand.ndim))


class Scale(nn.Module):
    """Multiplies by learned factors, and may add a bias."""

    def __init__(self, shape: int | Sequence[int], axis: int = 1, bias: bool = False):
        super().__init__()
        self.axis = axis
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = x * align(self.weight, x, self.axis)
        return x if self.bias is None else x + align(self.bias, x, self.axis)


class Bias(nn.Module):
    def __init__(self, shape: int | Sequence[int], axis: int = 1):
        super().__init__()
        self.axis = axis
        self.bias = nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor) -> Tensor:
        return x + align(self.bias, x, self.axis)


class Constant(nn.Module):
    value: Tensor

    def __init__(self, shape: Sequence[int], value: float):
        super().__init__()
        self.register_buffer("value", torch.full(shape, float(value)), persistent=False)

    def forward(self) -> Tensor:
        return self.value


class TransposedLinear(nn.Module):
    """Holds its weight as (in, out), so that it can share an nn.Linear's."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(in_features, out_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class BiasedEmbedding(nn.Embedding):
    def __init__(self, num_embeddings: int, embedding_dim: int):
        super().__init__(num_embeddings, embedding_dim)
        self.bias = nn.Parameter(torch.zeros(embedding_dim))

    def forward(self, indices: Tensor) -> Tensor:
        return super().forward(indices) + self.bias


class WithinChannelNorm(nn.Module):
    """Local response normalisation over a square of each channel."""

    def __init__(self, size: int, alpha: float, beta: float):
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta

    def forward(self, x: Tensor) -> Tensor:
        means = F.avg_pool2d(F.pad(x * x, [self.size // 2] * 4), self.size, stride=1)
        return x * (1 + self.alpha * means).pow(-self.beta)


def clip_between(x: Tensor, low: float, high: float) -> Tensor:
    """Passes gradients on the bounds too, which clamp does only in some versions of torch."""
    clipped = x.detach().clamp(low, high)
    return torch.where(clipped == x, x, clipped)


def standardize(x: Tensor, dim: tuple[int, ...], eps: float) -> Tensor:
    """Unlike torch's norms, Caffe's MVN adds eps outside the root."""
    centred = x - x.mean(dim, keepdim=True)
    return centred / (centred.std(dim, correction=0, keepdim=True) + eps)


def crop_like(x: Tensor, pattern: Tensor, offsets: Sequence[int]) -> Tensor:
    """Cut the last axes of `x` to the lengths of those of `pattern`."""
    for axis, offset in enumerate(offsets, start=x.ndim - len(offsets)):
        x = x.narrow(axis, offset, pattern.shape[axis])
    return x


def rank_largest(x: Tensor, k: int, dim: int) -> Tensor:
    """The indices of the k largest values. Of equal ones, Caffe puts the last first."""
    from_end = x.flip(dim).argsort(dim=dim, descending=True, stable=True)
    return x.shape[dim] - 1 - from_end.narrow(dim, 0, k)


def sliding_windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A view of (batch, channels, positions..., places in the window...)."""
    geometry = zip(kernel, stride, dilation, strict=True)
    for axis, (length, step, gap) in enumerate(geometry, start=2):
        x = x.unfold(axis, gap * (length - 1) + 1, step)[..., ::gap]
    return x


def unfold_columns(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """F.unfold for any number of axes, with the positions left unflattened."""
    axes = len(kernel)
    x = F.pad(x, [margin for margin in reversed(padding) for _ in range(2)])
    order = [0, 1, *range(2 + axes, 2 + 2 * axes), *range(2, 2 + axes)]
    windows = sliding_windows(x, kernel, stride, dilation)
    return windows.permute(order).flatten(1, 1 + axes)


class ConvNd(nn.Module):
    """A convolution over a number of axes for which torch has none."""

    def __init__(
        self,
        weight_shape: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int = 1,
        bias: bool = True,
        transposed: bool = False,
    ):
        super().__init__()
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.groups, self.transposed = groups, transposed
        outputs = weight_shape[1] * groups if transposed else weight_shape[0]
        self.weight = nn.Parameter(torch.zeros(weight_shape))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        kernel, stride, padding = self.weight.shape[2:], self.stride, self.padding
        weight = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        if self.transposed:  # The mirrored kernel, over the input spread with zeros.
            along = zip(x.shape[2:], stride, strict=True)
            spread = x.new_zeros((*x.shape[:2], *((n - 1) * s + 1 for n, s in along)))
            spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
            reaches = zip(kernel, self.dilation, padding, strict=True)
            padding = [gap * (length - 1) - pad for length, gap, pad in reaches]
            x, stride = spread, [1] * len(kernel)
            weight = weight.flip(list(range(3, weight.ndim))).transpose(1, 2)
        columns = unfold_columns(x, kernel, stride, padding, self.dilation)
        grouped = columns.reshape(len(x), self.groups, -1, math.prod(columns.shape[2:]))
        y = (weight.flatten(2) @ grouped).reshape(len(x), -1, *columns.shape[2:])
        return y if self.bias is None else y + align(self.bias, y, 1)


class CaffePool2d(nn.Module):
    """Caffe's pooling where torch's differs, as with wide padding or a long stride.

    A window that holds no value gives 0. Without a kernel, the window is the plane.
    """

    def __init__(
        self,
        kind: str,
        kernel: Sequence[int] | None = None,
        stride: Sequence[int] = (1, 1),
        padding: Sequence[int] = (0, 0),
        ceil_mode: bool = True,
        return_indices: bool = False,
    ):
        super().__init__()
        self.kind, self.kernel, self.stride = kind, kernel, stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.return_indices = return_indices

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        kernel, stride = tuple(self.kernel or x.shape[2:]), tuple(self.stride)
        sides: list[int] = []
        divisors = []
        geometry = zip(x.shape[2:], kernel, stride, self.padding, strict=True)
        for size, length, step, pad in geometry:
            last = (size + 2 * pad - length + (step - 1) * self.ceil_mode) // step
            if any(self.padding) and last * step >= size + pad:
                last -= 1
            sides[:0] = [pad, last * step + length - pad - size]
            # An average counts the padding, but not what hangs over beyond it.
            starts = torch.arange(last + 1, device=x.device) * step - pad
            divisors.append((size + pad - starts).clamp(1, length))
        if self.kind == "MAX":
            padded = F.pad(x, sides, value=-math.inf)
            maxima, found = F.max_pool2d_with_indices(padded, kernel, stride)
            row = found // padded.shape[3] - self.padding[0]
            column = found % padded.shape[3] - self.padding[1]
            empty = (row >= x.shape[2]) | (column >= x.shape[3])
            maxima = maxima.masked_fill(empty, 0)
            indices = (row * x.shape[3] + column).masked_fill(empty, -1).to(x.dtype)
            return (maxima, indices) if self.return_indices else maxima
        values = sliding_windows(F.pad(x, sides), kernel, stride, (1, 1)).flatten(4)
        sums = values.sum(4)
        if self.kind == "AVE":
            return sums / torch.outer(*divisors)
        if not self.training:  # STOCHASTIC gives the mean of what it draws in training.
            return values.square().sum(4) / torch.where(sums > 0, sums, math.inf)
        reached = values.cumsum(4) >= (torch.rand_like(sums) * sums)[..., None]
        return values.gather(4, reached.byte().argmax(4, keepdim=True))[..., 0]


class PyramidPool(nn.Module):
    """Level n has 2**n windows a side. They are padded to fit, not adaptive."""

    def __init__(self, kind: str, height: int):
        super().__init__()
        self.kind, self.height = kind, height

    def forward(self, x: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for bins in (2**level for level in range(self.height)):
            kernel = [math.ceil(size / bins) for size in x.shape[2:]]
            padding = [(-size % bins + 1) // 2 for size in x.shape[2:]]
            pool = CaffePool2d(self.kind, kernel, kernel, padding)
            levels.append(pool.train(self.training)(x))
        if self.height == 1:
            return levels[0]
        return torch.cat([level.flatten(1) for level in levels], dim=1)


def lstm_step(cell: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
    """The new cell and hidden state. In torch, the gates' order is i, f, g, o."""
    i, f, o, g = gates.chunk(4, dim=-1)
    cell = cont[..., None] * f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return cell, o.sigmoid() * cell.tanh()


class Recurrent(nn.Module):
    """Takes (time, streams, features). Where `cont` is 0, a new sequence starts.

    The state goes on from call to call, unless it is passed in. No gradient crosses it.
    """

    gate_count = state_count = 1

    def __init__(self, input_size: int, hidden_size: int, static_size: int = 0):
        super().__init__()
        gates = self.gate_count * hidden_size
        self.weight = nn.Parameter(torch.zeros(gates, input_size))
        self.bias = nn.Parameter(torch.zeros(gates))
        if static_size:
            self.static_weight = nn.Parameter(torch.zeros(gates, static_size))
        self.hidden_weight = nn.Parameter(torch.zeros(gates, hidden_size))
        # For training and for evaluation, which read different streams.
        self.carried: dict[bool, list[Tensor]] = {}

    def forward(
        self, x: Tensor, cont: Tensor, *given: Tensor, static: Tensor | None = None
    ) -> Tensor | tuple[Tensor, ...]:
        inputs = F.linear(x.flatten(2), self.weight, self.bias)
        if static is not None:
            static = static.reshape(len(static), -1)
            inputs = inputs + F.linear(static, self.static_weight)
        state = [part[0].detach() for part in given] or self.carried.get(self.training)
        if not state or len(state[0]) != x.shape[1]:
            zeros = x.new_zeros(x.shape[1], self.hidden_weight.shape[1])
            state = [zeros] * self.state_count
        state, hidden = [part.to(x) for part in state], []
        for gates, goes_on in zip(inputs, cont, strict=True):
            recalled = F.linear(state[0] * goes_on[:, None], self.hidden_weight)
            state = self.advance(gates + recalled, goes_on, state)
            hidden.append(state[0])
        self.carried[self.training] = state = [part.detach() for part in state]
        y = self.output(torch.stack(hidden))
        return (y, *(part[None] for part in state)) if given else y

    def advance(self, gates: Tensor, cont: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [gates.tanh()]

    def output(self, hidden: Tensor) -> Tensor:
        return hidden


class CaffeLSTM(Recurrent):
    gate_count, state_count = 4, 2

    def advance(self, gates: Tensor, cont: Tensor, state: list[Tensor]) -> list[Tensor]:
        cell, hidden = lstm_step(state[1], gates, cont)
        return [hidden, cell]


class CaffeRNN(Recurrent):
    def __init__(self, input_size: int, hidden_size: int, static_size: int = 0):
        super().__init__(input_size, hidden_size, static_size)
        self.output_weight = nn.Parameter(torch.zeros(hidden_size, hidden_size))
        self.output_bias = nn.Parameter(torch.zeros(hidden_size))

    def output(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output_weight, self.output_bias).tanh()
