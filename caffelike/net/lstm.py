"""Caffe's LSTM as one call of torch's, which has no `cont` to reset a stream in mid-sequence.

So each reset becomes a timestep of its own, in which the input and forget gates are shut. That
leaves a state of zeros. Streams with fewer resets end in timesteps that keep their cell as it is.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.graph.model import Step
from caffelike.nn.recurrent import CaffeLSTM

# Added to a gate, this leaves its sigmoid at exactly 0 or 1.
_DECISIVE = 1e20
# What a timestep's calls cost in the module's loop, and what it costs to lay a weight out for
# torch, both in products of one weight.
_PRODUCTS_PER_TIMESTEP, _PRODUCTS_PER_WEIGHT = 3_000_000, 150


def run(step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
    lstm: CaffeLSTM = step.module  # type: ignore[assignment]
    if not _suits(lstm, *bottoms[:2]):
        return step.run(bottoms)
    tops = lstm.run(partial(_unroll, lstm), *bottoms)
    return list(tops) if isinstance(tops, tuple) else [tops]


def _suits(lstm: CaffeLSTM, x: Tensor, cont: Tensor) -> bool:
    """A wide layer spends its time in the products, which the added timesteps only add to."""
    if not (profile(x).free_read_back and x.numel()):
        return False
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
