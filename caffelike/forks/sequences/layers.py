"""Reading text: CRNN's CTC, and CTPN's LSTM with the layers that turn its sequences round."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.forks.sequences.nn import (
    ClippedLSTM,
    Continuation,
    StreamLSTM,
    sequence_accuracy,
    warp_ctc_loss,
)
from caffelike.forks.ssd.layers import Permute
from caffelike.formats.blobs import Shape
from caffelike.layers.base import (
    MANY,
    Blob,
    Content,
    Layer,
    Point,
    Reads,
    canonical_axis,
    register_variant,
)
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import END, Wire, Writer
from caffelike.layers.op import Op
from caffelike.layers.recurrent import LSTM, Recurrent, onnx_weights


class ContinuationIndicator(Layer):
    bottom_count = (0, 0)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shape = self.param.time_step, self.param.batch_size
        require(all(shape), "continuation_indicator_param needs time_step and batch_size")
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Continuation, *self.top_shapes()[0])

    def onnx(self, g: Writer) -> Wire:
        return g.op("Identity", self.lower().build()())


class CtcLoss(Layer):
    """Takes scores of (time, items, classes), and a row of labels for each item."""

    is_capturable = False
    gradient_note = "its loss is divided by the batch size, but its gradient is not"
    gradient_count = 1

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        fits = len(scores) > 2 and len(labels) > 1 and labels[0] == scores[1]
        require(fits, "it takes time x items x classes, and items x labels")
        steps, size, blank = self.param.time_step, self.param.alphabet_size, self.param.blank_label
        fits = 0 < steps <= scores[0] and size == math.prod(scores[2:])
        require(fits, "ctc_loss_param's time_step and alphabet_size must fit the scores")
        require(0 <= blank < size, f"ctc_loss_param.blank_label {blank} is outside the alphabet")
        return [()]

    def indices(self, *bottoms: Shape) -> Indices:
        return Indices(1, self.param.alphabet_size, "label", "classes of alphabet_size")

    def lower(self, *bottoms: Shape) -> Op:
        return Op(warp_ctc_loss, steps=self.param.time_step, blank=self.param.blank_label)


class LabelsequenceAccuracy(Layer):
    """Takes scores of (items, time, classes), where CtcLoss has time first."""

    chooses = True
    gradient_count = 0

    def top_shapes(self, scores: Shape, labels: Shape) -> list[Shape]:
        fits = len(scores) > 2 and len(labels) > 1 and labels[0] == scores[0]
        require(fits, "it takes items x time x classes, and items x labels")
        return [()]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(sequence_accuracy, blank=self.param.blank_label)


class Lstm(Layer):
    """Each pass has whole sequences, as (time, streams, ...)."""

    blocks = ("lstm_param",)
    gradient_note = "clipping_threshold limits the gates' gradients"
    reads = Reads(Content.EVERY_VALUE)
    feature_axis = 2

    def declare(self, *bottoms: Shape) -> list[Blob]:
        param, gates = self.param, 4 * self.param.num_output
        require(gates, "lstm_param.num_output must be positive")
        self.inputs = math.prod(bottoms[0][self.feature_axis :])
        return [
            Blob("weight", (gates, self.inputs), param.weight_filler, "weight_filler"),
            Blob("hidden_weight", (gates, param.num_output), param.weight_filler, "weight_filler"),
            Blob("bias", (gates,), param.bias_filler, "bias_filler"),
        ]

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        fits = len(bottoms[0]) > 2 and math.prod(bottoms[0][2:]) == self.inputs
        require(fits, f"it takes time x streams x {self.inputs} values")
        return [(*bottoms[0][:2], self.param.num_output)]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        return 8 * (self.inputs + tops[0][-1]) * math.prod(tops[0])

    def lower(self, *bottoms: Shape) -> Op:
        param = self.param
        return Op(ClippedLSTM, self.inputs, param.num_output, clip=param.clipping_threshold)

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Each step's gates pass on the share of their gradient that the clipping leaves."""
        twin, steps = copy(point.module), list[Tensor]()

        def watched(gates: Tensor) -> Tensor:
            steps.append(point.module.limit(gates.requires_grad_()))
            return steps[-1]

        twin.limit = watched
        with torch.enable_grad():
            arriving = torch.autograd.grad(copy(twin)(*bottoms), steps, point.gradients[0])
        limit = self.param.clipping_threshold or math.inf
        shares = ((limit / gradient.abs()).clamp(max=1) for gradient in arriving)
        twin.limit = lambda gates: point.scale_gradient(gates, next(shares))
        with point:
            return [twin(*bottoms)]

    def onnx(self, g: Writer, x: Wire) -> Wire:
        weights = onnx_weights(g, LSTM.onnx_gates, *g.blobs)
        y = g.op("LSTM", g.flatten(x, 2), *weights, hidden_size=self.param.num_output)
        return g.op("Squeeze", y, [1])


@register_variant("Lstm", lambda spec: len(spec.bottom) > 1)
@register_variant("Lstm", lambda spec: spec.lstm_param.HasField("batch_size"))
class StreamLstm(Lstm):
    """junhyukoh's. It takes (time x streams, ...), perhaps `cont`, and ignores further bottoms."""

    gradient_note = f"{Lstm.gradient_note}, and the hidden weight's gradient ignores restarts"
    bottom_count = (1, MANY)
    positive_fields = ("batch_size",)
    feature_axis, state_count = 1, 2
    is_capturable = False
    replayable = False
    onnx = None  # type: ignore[assignment]
    state_in: Any = Recurrent.state_in
    restore_in: Any = Recurrent.restore_in

    def configure(self) -> None:
        super().configure()
        self.width, self.carries_state = self.param.num_output, len(self.spec.bottom) > 1

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        x, streams = bottoms[0], self.param.batch_size
        fits = x and x[0] % streams == 0 and math.prod(x[1:]) == self.inputs
        require(fits, f"it takes a multiple of {streams} items of {self.inputs} values")
        for cont in bottoms[1:2]:
            fits = cont[:1] == (math.prod(cont),) and cont[0] >= x[0] // streams + streams - 1
            require(fits, "the second bottom needs one value for each item")
        return [(x[0], self.width)]

    def lower(self, *bottoms: Shape) -> Op:
        sizes = self.inputs, self.width, self.param.batch_size
        return Op(StreamLSTM, *sizes, clip=self.param.clipping_threshold)


class Transpose(Permute):
    blocks = ("transpose_param",)

    def order(self, shape: Shape) -> list[int]:
        order, axes = list(self.param.dim), list(range(len(shape)))
        require(sorted(order) == axes, f"transpose_param.dim {order} must name each axis once")
        return order


class Reverse(Layer):
    def axes(self, shape: Shape) -> list[int]:
        return [canonical_axis(self.param.axis, shape, "reverse_param.axis")]

    def top_shapes(self, shape: Shape) -> list[Shape]:
        self.axes(shape)
        return [shape]

    def lower(self, *bottoms: Shape) -> Op:
        return Op(Tensor.flip, self.axes(bottoms[0]))

    def onnx(self, g: Writer, x: Wire) -> Wire:
        axes = self.axes(x.shape)
        back = [-1] * len(axes)
        return g.op("Slice", x, back, [-END] * len(axes), axes, back) if axes else x
