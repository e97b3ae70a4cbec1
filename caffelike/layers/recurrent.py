"""LSTM and RNN, over blobs of (time, streams, ...).

`cont` can reset the state at any timestep, which ONNX's operators cannot. So there each timestep
is a node of its own, unless the user promises whole sequences.
"""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from caffelike import glog
from caffelike.errors import require
from caffelike.formats import blobs
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import LayerState
from caffelike.layers.base import Blob, Content, Layer, Point, Reads, SavedTensors, listed
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import Wire, Writer
from caffelike.layers.op import Op
from caffelike.nn import recurrent
from caffelike.randomness import fillers
from caffelike.randomness.generators import Randomness

_STATE = "in Caffe no gradient crosses the exposed state"
_GATE = "Caffe differentiates the forget gate as though cont were 0 or 1"


class Recurrent(Layer):
    """Bottoms: the input; `cont`, 0 where a sequence starts; perhaps an input for all times.

    The state is carried from pass to pass, or with expose_hidden comes as further bottoms and
    leaves as further tops. No gradient goes through it either way.
    """

    is_capturable, is_recurrent = False, True
    suits_onnxruntime = False  # Its ONNX form carries no state.
    blocks = ("recurrent_param",)
    bottom_count, top_count = (2, 5), (1, 3)
    batch_axis = 1
    replayable = False
    module_type: ClassVar[type[recurrent.Recurrent]]
    # Caffe's gates in the order of ONNX's.
    onnx_gates: ClassVar[list[int]]
    gradient_note = _STATE
    reads = Reads(Content.EVERY_VALUE)
    lends_gradient = True

    def configure(self) -> None:
        self.state_count = self.module_type.state_count
        self.gate_count = self.module_type.gate_count
        self.width: int = self.param.num_output
        require(self.width > 0, "recurrent_param.num_output must be positive")
        self.exposed: int = self.state_count * self.param.expose_hidden
        self.carries_state = not self.exposed
        self.has_static = len(self.spec.bottom) > 2 + self.exposed
        require(
            len(self.spec.bottom) - self.has_static - 1 == len(self.spec.top) == 1 + self.exposed,
            f"with expose_hidden {'on' if self.exposed else 'off'}, it takes {2 + self.exposed} "
            f"or {3 + self.exposed} bottoms and {1 + self.exposed} tops",
        )
        if self.param.debug_info:
            glog.warn(f"{self.spec.name}: recurrent_param.debug_info has no unrolled net to show")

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
            f"it takes time x streams x {self.inputs} values, and cont as time x streams",
        )
        if self.has_static:
            require(
                bottoms[2][:1] == x[1:2] and math.prod(bottoms[2][1:]) == self.statics,
                f"the static input is {describe(bottoms[2])}, not {x[1]} x {self.statics}",
            )
        states = [(1, x[1], self.width)] * self.exposed
        require(
            list(bottoms[2 + self.has_static :]) == states,
            f"the states must be {listed(states)}",
        )
        return [(*x[:2], self.width), *states]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        steps, streams = bottoms[1]
        once = self.statics * self.gate_count * self.width
        weights = sum(math.prod(blob.shape) for blob in self.declared if blob.shape[1:])
        return 2 * streams * (steps * (weights - once) + once)

    def has_gradient(self, bottom: int) -> bool:
        return bottom != 1

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(1, 2)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(self.module_type, self.inputs, self.width, static_size=self.statics)

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        # Caffe fills these for every timestep, and keeps the first.
        for blob in self.blobs_of_a_step() * (self.steps - 1):
            fillers.fill(blob.filler, blob.shape, randomness.stream)
        module = cast(recurrent.Recurrent, op.build())
        module.gpu_mode = randomness.gpu_mode
        return module

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        def advance(gates: Tensor, cont: Tensor, state: list[Tensor]) -> Any:
            gates = _surrogate_gates(point, gates, cont) if self.gate_count == 4 else gates
            return point.module.advance(gates, cont, state)

        twin, inputs = copy(point.module), 2 + self.has_static
        twin.advance = advance
        result = twin(*bottoms[:inputs], *map(point.hold, bottoms[inputs:]))
        return [result[0] if self.exposed else result]

    def state_in(self, module: Any) -> LayerState:
        carried = module.carried.get(module.training, [])
        return LayerState(carried=[blobs.packed(part.float().cpu().numpy()) for part in carried])

    def restore_in(self, module: Any, state: LayerState) -> None:
        carried = [torch.tensor(blobs.to_array(blob)) for blob in state.carried]
        fitting = [(*carried[0].shape[:1], self.width)] * self.state_count if carried else []
        require([tensor.shape for tensor in carried] == fitting, "its shape has changed")
        module.carried = {module.training: carried}

    def onnx(self, g: Writer, x: Wire, cont: Wire, *others: Wire) -> list[Wire]:
        kind = self.spec.type
        weight, bias, *rest = g.blobs
        inputs = g.flatten(x, 2)
        if self.has_static:  # It is as though it came with the input at every timestep.
            shape = [*g.lengths(x, 0, 2), self.statics]
            static = g.op("Expand", g.op("Flatten", others[0]), shape)
            inputs = g.op("Concat", inputs, static, axis=2)
            weight = torch.cat([weight, rest.pop(0)], 1)
        weights = onnx_weights(g, self.onnx_gates, weight, rest[0], bias)

        state = list(others[self.has_static :])
        continues = g.op("Unsqueeze", cont, [2])
        steps = 1 if g.whole_sequences else self.steps
        parts = g.ops("Split", steps, inputs, [1] * steps, axis=0) if steps > 1 else [inputs]
        pieces = []
        for step, piece in enumerate(parts):
            kept = g.op("Slice", continues, [step], [step + 1])
            initial = [None, *(g.op("Mul", part, kept) for part in state)] if state else []
            count = 1 + self.state_count
            hidden, *state = g.ops(kind, count, piece, *weights, *initial, hidden_size=self.width)
            pieces.append(hidden)
        y = g.op("Squeeze", g.op("Concat", *pieces, axis=0) if pieces[1:] else pieces[0], [1])
        if kind == "RNN":
            output_weight, output_bias = g.weights(output_weight=rest[1].T, output_bias=rest[2])
            y = g.op("Tanh", g.op("Add", g.op("MatMul", y, output_weight), output_bias))
        return [y, *state[: self.exposed]]


class RNN(Recurrent):
    module_type, onnx_gates = recurrent.CaffeRNN, [0]

    def blobs_of_a_step(self) -> list[Blob]:
        weight = self.blob("output_weight", self.width, self.width)
        return [*super().blobs_of_a_step(), weight, self.blob("output_bias", self.width)]


class LSTM(Recurrent):
    module_type, onnx_gates = recurrent.CaffeLSTM, [0, 2, 1, 3]
    gradient_note = f"{_GATE}, and {_STATE}"


class LSTMUnit(Layer):
    """One step: (cell, gates, cont) to (cell, hidden)."""

    bottom_count, top_count = (3, 3), (2, 2)
    batch_axis = 1
    gradient_note = _GATE
    reads = Reads(Content.VALUES, top=Content.EVERY_VALUE)
    gradient_count = 2

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        cell, gates, cont = bottoms
        require(
            len(cell) == 3 and cell[0] == 1 and cont == cell[:2] and gates == (*cont, 4 * cell[2]),
            "it takes 1 x N x D, 1 x N x 4D and 1 x N",
        )
        return [cell, cell]

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(2, 2)

    def lower(self, *bottoms: Shape) -> Op:
        return Op(recurrent.lstm_step)

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        self.gpu_mode = randomness.gpu_mode
        return (Op(recurrent.lstm_step, gpu_mode=True) if self.gpu_mode else op).build()

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        cell, gates, cont = bottoms
        return list(point.module(cell, _surrogate_gates(point, gates, cont), cont))

    def backward(self, saved: SavedTensors) -> Sequence[Tensor | None]:
        before, gates, cont = saved.bottoms
        opened = recurrent.open_gates(gates, cont, self.gpu_mode)
        return recurrent.lstm_gradients(before, opened, saved.top, *saved.gradients)

    def onnx(self, g: Writer, before: Wire, gates: Wire, cont: Wire) -> list[Wire]:
        *logits, candidate = g.ops("Split", 4, gates, [g.length(before, 2)] * 4, axis=2)
        admit, keep, show = (g.op("Sigmoid", logit) for logit in logits)
        kept = g.op("Mul", g.op("Mul", keep, g.op("Unsqueeze", cont, [2])), before)
        cell = g.op("Add", kept, g.op("Mul", admit, g.op("Tanh", candidate)))
        return [cell, g.op("Mul", show, g.op("Tanh", cell))]


def onnx_weights(g: Writer, gates: list[int], *blobs: Tensor) -> list[Wire]:
    """The weight, hidden weight and bias, with the `gates` in ONNX's order and its second bias."""
    weight, hidden_weight, bias = (
        blob.unflatten(0, (len(gates), -1))[gates].flatten(0, 1)[None] for blob in blobs
    )
    both_biases = torch.cat([bias, torch.zeros_like(bias)], 1)
    return g.weights(weight=weight, hidden_weight=hidden_weight, bias=both_biases)


def _surrogate_gates(point: Point, gates: Tensor, cont: Tensor) -> Tensor:
    """With s the forget gate's sigmoid, Caffe has 1 - cont * s where the derivative has 1 - s."""
    (i, f, o, g), cont = gates.chunk(4, -1), cont[..., None]
    factor = torch.where(cont * (1 - cont) == 0, 1, 1 + (1 - cont) * f.exp())
    return torch.cat([i, point.scale_gradient(f, factor), o, g], -1)
