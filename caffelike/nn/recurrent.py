"""Caffe's LSTM and RNN, whose state `cont` can reset at any timestep."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def open_gates(gates: Tensor, cont: Tensor, gpu_mode: bool) -> list[Tensor]:
    """i, f, o, g, where torch has i, f, g, o; and what the backward pass takes for f's sigmoid."""
    i, f, o, g = gates.chunk(4, -1)
    sigmoid = torch.sigmoid(f)
    f = sigmoid * cont[..., None]
    return [torch.sigmoid(i), f, torch.sigmoid(o), torch.tanh(g), sigmoid if gpu_mode else f]


def lstm_gradients(
    before: Tensor, opened: list[Tensor], cell: Tensor, of_cell: Tensor, of_hidden: Tensor
) -> tuple[Tensor, Tensor, None]:
    """Caffe's. Those of its CPU mode are the true ones only where cont is 0 or 1."""
    i, f, o, g, sigmoid = opened
    squashed = torch.tanh(cell)
    total = of_cell + of_hidden * o * (1 - squashed * squashed)
    of_gates = [
        total * g * i * (1 - i),
        total * before * f * (1 - sigmoid),
        of_hidden * squashed * o * (1 - o),
        total * i * (1 - g * g),
    ]
    return total * f, torch.cat(of_gates, -1), None


class LSTMStep(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, before: Tensor, gates: Tensor, cont: Tensor, gpu_mode: bool
    ) -> tuple[Tensor, Tensor]:
        i, f, o, g, _ = opened = open_gates(gates, cont, gpu_mode)
        cell = f * before + i * g
        ctx.save_for_backward(before, cell, *opened)
        return cell, o * torch.tanh(cell)

    @staticmethod
    def backward(ctx: Any, of_cell: Tensor, of_hidden: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Caffe's LSTM has no second derivative, which create_graph asks for")
        before, cell, *opened = ctx.saved_tensors
        return *lstm_gradients(before, opened, cell, of_cell, of_hidden), None


def lstm_step(
    cell: Tensor, gates: Tensor, cont: Tensor, gpu_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """The new cell and hidden state."""
    state: tuple[Tensor, Tensor] = LSTMStep.apply(cell, gates, cont, gpu_mode)
    return state


class Recurrent(nn.Module):
    """Takes (time, streams, features); `cont`, which is 0 where a sequence starts; with a
    `static_size`, an input for all times; and perhaps the state, which it then also returns.

    Otherwise the state goes on from call to call. No gradient crosses it either way.
    """

    gate_count = state_count = 1
    gpu_mode = False  # Whether the gradients are those of Caffe's GPU code.

    def __init__(self, input_size: int, hidden_size: int, static_size: int = 0) -> None:
        super().__init__()
        gates, self.has_static = self.gate_count * hidden_size, static_size > 0
        self.weight = nn.Parameter(torch.zeros(gates, input_size))
        self.bias = nn.Parameter(torch.zeros(gates))
        if static_size:
            self.static_weight = nn.Parameter(torch.zeros(gates, static_size))
        self.hidden_weight = nn.Parameter(torch.zeros(gates, hidden_size))
        # For training and for evaluation, which read different streams.
        self.carried: dict[bool, list[Tensor]] = {}

    def forward(self, x: Tensor, cont: Tensor, *others: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.run(self.unroll, x, cont, *others)

    def run(
        self, unroll: Callable[..., Any], x: Tensor, cont: Tensor, *others: Tensor
    ) -> Tensor | tuple[Tensor, ...]:
        static = others[0].unsqueeze(-1).flatten(1) if self.has_static else None
        given = others[1:] if self.has_static else others
        state = [part[0].detach() for part in given] or self.first_state(x)
        hidden, state = unroll(x.flatten(2), cont.detach(), static, state)
        y, state = self.output(hidden), [part.detach() for part in state]
        if not torch.compiler.is_exporting():  # An exported program starts from zeros.
            self.carried = {**self.carried, self.training: state}
        return (y, *(part[None] for part in state)) if given else y

    def first_state(self, x: Tensor) -> list[Tensor]:
        carried = [] if torch.compiler.is_exporting() else self.carried.get(self.training)
        if carried and carried[0].shape[0] == x.shape[1]:
            return [part.to(x, copy=True) for part in carried]
        return [x.new_zeros(x.shape[1], self.hidden_weight.shape[1])] * self.state_count

    def unroll(
        self, x: Tensor, cont: Tensor, static: Tensor | None, state: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The hidden state at all times, and the whole state at the last."""
        inputs, hidden = self.gate_inputs(x, static), []
        for gates, goes_on in zip(inputs.unbind(), cont.unbind(), strict=True):
            recalled = gates.addmm(state[0] * goes_on[:, None], self.hidden_weight.T)
            state = self.advance(recalled, goes_on, state)
            hidden.append(state[0])
        return torch.stack(hidden), state

    def gate_inputs(self, x: Tensor, static: Tensor | None) -> Tensor:
        inputs = F.linear(x, self.weight, self.bias)
        return inputs if static is None else inputs + F.linear(static, self.static_weight)

    def advance(self, gates: Tensor, cont: Tensor, state: list[Tensor]) -> list[Tensor]:
        return [gates.tanh()]

    def output(self, hidden: Tensor) -> Tensor:
        return hidden


class CaffeLSTM(Recurrent):
    gate_count, state_count = 4, 2

    def advance(self, gates: Tensor, cont: Tensor, state: list[Tensor]) -> list[Tensor]:
        cell, hidden = lstm_step(state[1], gates, cont, self.gpu_mode)
        return [hidden, cell]


class CaffeRNN(Recurrent):
    def __init__(self, input_size: int, hidden_size: int, static_size: int = 0) -> None:
        super().__init__(input_size, hidden_size, static_size)
        self.output_weight = nn.Parameter(torch.zeros(hidden_size, hidden_size))
        self.output_bias = nn.Parameter(torch.zeros(hidden_size))

    def output(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.output_weight, self.output_bias).tanh()
