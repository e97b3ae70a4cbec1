"""LSTM and RNN, over blobs of (time, streams, ...)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from caffelike import glog
from caffelike.errors import require
from caffelike.formats import blobs
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Blob, Found, Layer, Trait, listed, register
from caffelike.layers.point import Point
from caffelike.randomness import fillers
from caffelike.randomness.generators import Randomness

_STATE = "in Caffe no gradient crosses the exposed state"
_GATE = "Caffe differentiates the forget gate as though cont were 0 or 1"


class Recurrent(Layer):
    """Bottoms: the input; `cont`, 0 where a sequence starts; perhaps an input for all times.

    The state is carried from pass to pass, or with expose_hidden comes as further bottoms and
    leaves as further tops. No gradient goes through it either way.
    """

    blocks = ("recurrent_param",)
    bottom_count, top_count = (2, 5), (1, 3)
    replayable = False
    is_recordable = False
    state_count: ClassVar[int]
    gate_count: ClassVar[int]
    gradient_note = _STATE

    def configure(self) -> None:
        self.width: int = self.param.num_output
        require(self.width > 0, "recurrent_param.num_output must be positive")
        self.exposed: int = self.state_count * self.param.expose_hidden
        self.has_static = len(self.spec.bottom) > 2 + self.exposed
        require(
            len(self.spec.bottom) - self.has_static - 1 == len(self.spec.top) == 1 + self.exposed,
            f"with expose_hidden {'on' if self.exposed else 'off'}, it takes {2 + self.exposed} "
            f"or {3 + self.exposed} bottoms and {1 + self.exposed} tops",
        )
        if self.param.debug_info:
            glog.warn(f"{self.spec.name}: recurrent_param.debug_info has no unrolled net to show")
        self.carried: list[Tensor] = []

    def declare(self, *bottoms: Shape) -> list[Blob]:
        require(len(bottoms[0]) > 2, f"the input is {describe(bottoms[0])}, but needs three axes")
        self.steps, streams = bottoms[0][:2]
        glog.say(
            "recurrent_layer.cpp:20",
            f"Initializing recurrent layer: assuming input batch contains {self.steps} timesteps "
            f"of {streams} independent streams.",
        )
        gates, self.inputs = self.gate_count * self.width, math.prod(bottoms[0][2:])
        self.statics = math.prod(bottoms[2][1:]) if self.has_static else 0
        static = [self.blob("static_weight", gates, self.statics)] if self.has_static else []
        first = [self.blob("weight", gates, self.inputs), self.blob("bias", gates), *static]
        return first + self.blobs_of_a_step()

    def blobs_of_a_step(self) -> list[Blob]:
        return [self.blob("hidden_weight", self.gate_count * self.width, self.width)]

    def blob(self, name: str, *shape: int) -> Blob:
        field = "weight_filler" if shape[1:] else "bias_filler"
        return Blob(name, shape, getattr(self.param, field), field, never_frozen=True)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        x, cont = bottoms[:2]
        require(
            len(x) > 2 and cont == x[:2] and math.prod(x[2:]) == self.inputs,
            f"it takes time x streams x {self.inputs} values, and cont as time x streams, "
            f"but the bottoms are {listed(bottoms)}",
        )
        if self.has_static:
            require(
                bottoms[2][:1] == x[1:2] and math.prod(bottoms[2][1:]) == self.statics,
                f"the static input is {describe(bottoms[2])}, not {x[1]} x {self.statics}",
            )
        states = [(1, x[1], self.width)] * self.exposed
        require(
            list(bottoms[2 + self.has_static :]) == states,
            f"the states must be {listed(states)}, but the bottoms are {listed(bottoms)}",
        )
        return [(*x[:2], self.width), *states]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        steps, streams = bottoms[1]
        once = self.statics * self.gate_count * self.width
        weights = sum(math.prod(blob.shape) for blob in self.declared if blob.shape[1:])
        return 2 * streams * (steps * (weights - once) + once)

    def has_gradient(self, bottom: int) -> bool:
        return bottom != 1

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.EVERY_VALUE

    def lends_gradient(self) -> bool:
        return True

    def start(self, randomness: Randomness, device: torch.device) -> None:
        # Caffe fills these for every timestep, and keeps the first.
        for blob in self.blobs_of_a_step() * (self.steps - 1):
            fillers.fill(blob.filler, blob.shape, randomness.stream)

    def forward(
        self, x: Tensor, cont: Tensor, *others: Tensor, point: Point | None = None
    ) -> list[Tensor]:
        weight, bias, *weights = self.blobs()
        inputs = F.linear(x.flatten(2), weight, bias)
        if self.has_static:
            inputs = inputs + F.linear(others[0].unsqueeze(-1).flatten(1), weights.pop(0))
        if self.exposed:
            state = [given[0].detach() for given in others[self.has_static :]]
        elif self.carried and len(self.carried[0]) == x.shape[1]:
            state = [carried.to(x, copy=True) for carried in self.carried]
        else:
            state = [x.new_zeros(x.shape[1], self.width)] * self.state_count
        hidden = []
        for gates, continues in zip(inputs, cont.detach()[..., None], strict=True):
            state = self.advance(
                gates.addmm(state[0] * continues, weights[0].T), continues, state, point
            )
            hidden.append(state[0])
        self.carried = [tensor.detach() for tensor in state]
        result = self.output(torch.stack(hidden), *weights[1:])
        return [result, *(tensor[None] for tensor in self.carried[: self.exposed])]

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        inputs = 2 + self.has_static
        return self.forward(*bottoms[:inputs], *map(point.hold, bottoms[inputs:]), point=point)[:1]

    def advance(
        self, gates: Tensor, cont: Tensor, state: list[Tensor], point: Point | None
    ) -> list[Tensor]:
        raise NotImplementedError

    def output(self, hidden: Tensor, *weights: Tensor) -> Tensor:
        return hidden

    def state(self) -> LayerState:
        return LayerState(carried=[blobs.packed(t.float().cpu().numpy()) for t in self.carried])

    def restore(self, state: LayerState) -> None:
        carried = [torch.tensor(blobs.to_array(blob)) for blob in state.carried]
        fitting = [(*carried[0].shape[:1], self.width)] * self.state_count if carried else []
        require([tensor.shape for tensor in carried] == fitting, "its shape has changed")
        self.carried = carried


@register
class RNN(Recurrent):
    state_count = gate_count = 1

    def blobs_of_a_step(self) -> list[Blob]:
        weight = self.blob("output_weight", self.width, self.width)
        return [*super().blobs_of_a_step(), weight, self.blob("output_bias", self.width)]

    def advance(
        self, gates: Tensor, cont: Tensor, state: list[Tensor], point: Point | None
    ) -> list[Tensor]:
        return [torch.tanh(gates)]

    def output(self, hidden: Tensor, *weights: Tensor) -> Tensor:
        return torch.tanh(F.linear(hidden, *weights))


@register
class LSTM(Recurrent):
    """Its gates come in the order i, f, o, g, where torch has i, f, g, o."""

    state_count, gate_count = 2, 4
    gradient_note = f"{_GATE}, and {_STATE}"

    def advance(
        self, gates: Tensor, cont: Tensor, state: list[Tensor], point: Point | None
    ) -> list[Tensor]:
        if point:
            gates = _surrogate_gates(point, gates, cont)
        cell, hidden = _Unit.apply(state[1], gates, cont)
        return [hidden, cell]


@register
class LSTMUnit(Layer):
    """One step: (cell, gates, cont) to (cell, hidden)."""

    bottom_count, top_count = (3, 3), (2, 2)
    gradient_note = _GATE

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        cell, gates, cont = bottoms
        require(
            len(cell) == 3 and cell[0] == 1 and cont == cell[:2] and gates == (*cont, 4 * cell[2]),
            f"it takes 1 x N x D, 1 x N x 4D and 1 x N, but the bottoms are {listed(bottoms)}",
        )
        return [cell, cell]

    def has_gradient(self, bottom: int) -> bool:
        return bottom != 2

    def reads_bottom(self, index: int) -> Trait | None:
        return Trait.VALUES

    def reads_top(self) -> Trait | None:
        return Trait.EVERY_VALUE

    def forward(self, cell: Tensor, gates: Tensor, cont: Tensor) -> list[Tensor]:
        return list(_Unit.apply(cell, gates, cont[..., None]))

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        cell, gates, cont = bottoms
        return self.forward(cell, _surrogate_gates(point, gates, cont[..., None]), cont)

    def backward(self, found: Found) -> Sequence[Tensor | None]:
        before, gates, cont = found.bottoms
        return _unit_gradients(before, _open(gates, cont[..., None]), found.top, *found.gradients)


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, before: Tensor, gates: Tensor, cont: Tensor) -> tuple[Tensor, Tensor]:
        i, f, o, g = opened = _open(gates, cont)
        cell = f * before + i * g
        ctx.save_for_backward(before, cell, *opened)
        return cell, o * torch.tanh(cell)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        before, cell, *opened = ctx.saved_tensors
        return _unit_gradients(before, opened, cell, *gradients)


def _open(gates: Tensor, cont: Tensor) -> list[Tensor]:
    i, f, o, g = gates.chunk(4, -1)
    return [torch.sigmoid(i), torch.sigmoid(f) * cont, torch.sigmoid(o), torch.tanh(g)]


def _surrogate_gates(point: Point, gates: Tensor, cont: Tensor) -> Tensor:
    """With s the forget gate's sigmoid, Caffe has 1 - cont * s where the derivative has 1 - s."""
    i, f, o, g = gates.chunk(4, -1)
    factor = torch.where(cont * (1 - cont) == 0, 1, 1 + (1 - cont) * f.exp())
    return torch.cat([i, point.scale_gradient(f, factor), o, g], -1)


def _unit_gradients(
    before: Tensor, opened: list[Tensor], cell: Tensor, of_cell: Tensor, of_hidden: Tensor
) -> tuple[Tensor, Tensor, None]:
    """f (1 - f) is the true derivative only where cont is 0 or 1."""
    i, f, o, g = opened
    squashed = torch.tanh(cell)
    total = of_cell + of_hidden * o * (1 - squashed * squashed)
    of_gates = [
        total * g * i * (1 - i),
        total * before * f * (1 - f),
        of_hidden * squashed * o * (1 - o),
        total * i * (1 - g * g),
    ]
    return total * f, torch.cat(of_gates, -1), None
