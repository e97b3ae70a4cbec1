"""Caffe's LSTM over a whole sequence, in fewer calls than the module's loop makes.

On the CPU it is one call of torch's LSTM, which has no `cont` to reset a stream in mid-sequence.
So each reset becomes a timestep of its own, in which the input and forget gates are shut. That
leaves a state of zeros. Streams with fewer resets end in timesteps that keep their cell as it is.

A GPU would have to wait for `cont` to be read, so there the loop stays, with a backward pass of
its own.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.graph.model import Step
from caffelike.nn.recurrent import CaffeLSTM, lstm_gradients, open_gates

# Added to a gate, this leaves its sigmoid at exactly 0 or 1.
_DECISIVE = 1e20
# What a timestep's calls cost in the module's loop, and what it costs to lay a weight out for
# torch, both in products of one weight.
_PRODUCTS_PER_TIMESTEP, _PRODUCTS_PER_WEIGHT = 3_000_000, 150


def run(step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    lstm: CaffeLSTM = step.module  # type: ignore[assignment]
    x, cont = bottoms[:2]
    may_look = profile(x).free_read_back
    if not x.numel() or (may_look and not _suits(lstm, x, cont)):
        return step.run(bottoms)
    tops = lstm.run(partial(_unroll if may_look else _loop, lstm), *bottoms)
    return list(tops) if isinstance(tops, tuple) else [tops]


def _suits(lstm: CaffeLSTM, x: Tensor, cont: Tensor) -> bool:
    """A wide layer spends its time in the products, which the added timesteps only add to."""
    resets = cont[1:] == 0
    added = int(resets.sum(0).max()) * x.shape[1]
    if lstm.has_static:  # It is multiplied anew at every timestep.
        added += cont.numel()
    cost = sum(map(torch.numel, lstm.parameters())) * (_PRODUCTS_PER_WEIGHT + added)
    return cost < len(x) * _PRODUCTS_PER_TIMESTEP and bool((resets | (cont[1:] == 1)).all())


def _unroll(
    lstm: CaffeLSTM, x: Tensor, cont: Tensor, static: Tensor | None, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    inputs, weights = [x], list[Tensor]([lstm.weight])
    if static is not None:
        inputs.append(static.expand(len(x), -1, -1))
        weights.append(lstm.static_weight)
    # Two more inputs act on the first two gates, and are 0 in the real timesteps.
    inputs.append(x.new_zeros(*cont.shape, 2))
    width = lstm.hidden_weight.shape[1]
    weights.append(_DECISIVE * torch.eye(4, 2).to(x).repeat_interleave(width, 0))

    times = F.pad(2 - cont[1:].long(), (0, 0, 1, 0)).cumsum(0)
    length, streams = int(times.max()) + 1, x.shape[1]
    places = (times * streams + torch.arange(streams)).flatten()
    spread = x.new_zeros(length, streams, sum(part.shape[2] for part in inputs))
    spread[..., -2] = -1
    spread[..., -1] = torch.where(torch.arange(length)[:, None] > times[-1], 1, -1)
    rows = spread.flatten(0, 1).index_copy(0, places, torch.cat(inputs, 2).flatten(0, 1))

    blobs = torch.cat(weights, 1), lstm.hidden_weight, lstm.bias, torch.zeros_like(lstm.bias)
    outputs, _, cell = torch.lstm(
        rows.view_as(spread), [(part * cont[0, :, None])[None] for part in state],
        list(map(_in_torchs_order, blobs)), has_biases=True, num_layers=1, dropout=0.0,
        train=torch.is_grad_enabled(), bidirectional=False, batch_first=False,
    )  # fmt: skip
    hidden = outputs.flatten(0, 1).index_select(0, places).view(*cont.shape, width)
    return hidden, [hidden[-1].clone(), cell[0]]


def _in_torchs_order(blob: Tensor) -> Tensor:
    i, f, o, g = blob.chunk(4)
    return torch.cat([i, f, g, o])


def _loop(
    lstm: CaffeLSTM, x: Tensor, cont: Tensor, static: Tensor | None, state: list[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    inputs = lstm.gate_inputs(x, static)
    hidden, cell = _Loop.apply(inputs, lstm.hidden_weight, cont, lstm.gpu_mode, *state)  # type: ignore[no-untyped-call]
    return hidden, [hidden[-1].clone(), cell]


class _Loop(torch.autograd.Function):
    """All that needs no other timestep's result is done outside the loops, for all at once."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, cont: Tensor, gpu_mode: bool, *first: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates, width = inputs.clone(), weight.shape[1]
        # The hidden state and the cell before each timestep, and after the last.
        states = inputs.new_empty(len(gates) + 1, 2, *first[0].shape)
        state = torch.stack(first, out=states[0])
        for own, goes_on, after in zip(gates, cont[..., None], states[1:], strict=True):
            recalled, kept = state * goes_on
            i, f, o, _ = own.addmm_(recalled, weight.T).sigmoid().chunk(4, 1)
            cell = torch.addcmul(f * kept, i, own[:, -width:].tanh(), out=after[1])
            torch.mul(o, cell.tanh(), out=after[0])
            state = after
        ctx.gpu_mode = gpu_mode
        ctx.save_for_backward(gates, weight, cont, states)
        return states[1:, 0].clone(), state[1].clone()

    @staticmethod
    def backward(ctx: Any, of_top: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("Caffe's LSTM has no second derivative, which create_graph asks for")
        gates, weight, cont, states = ctx.saved_tensors
        opened, cont = open_gates(gates, cont, ctx.gpu_mode), cont[..., None]
        (hidden, cells), one = states.unbind(1), gates.new_ones(())
        # What a gradient of 1 at each cell, and at each hidden state, sends to the others.
        to_before, of_gates, _unused = lstm_gradients(cells[:-1], opened, cells[1:], one, 0 * one)
        o, squashed = opened[2], cells[1:].tanh()
        to_cell, to_output_gate = o * (1 - squashed * squashed), hidden[1:] * (1 - o)

        of_hidden, of_cell = of_top[-1], 0 * one
        for t in reversed(range(len(gates))):
            total = torch.addcmul(of_cell, of_hidden, to_cell[t])
            own = of_gates[t].unflatten(1, (4, -1)).mul_(total[:, None])
            torch.mul(of_hidden, to_output_gate[t], out=own[:, 2])
            if t:
                of_hidden = torch.addcmul(of_top[t - 1], of_gates[t] @ weight, cont[t])
                of_cell = total * to_before[t]
        of_weight = of_gates.flatten(0, 1).T @ (hidden[:-1] * cont).flatten(0, 1)
        return of_gates, of_weight, None, None, None, None
