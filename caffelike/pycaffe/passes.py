"""Passes over blobs that last, as Caffe takes them.

A script may read or write any blob between any two layers. So each layer reads its bottoms from
the blobs and writes its tops into them, and autograd spans one layer at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from caffelike.devices import profile
from caffelike.errors import error_context, require
from caffelike.formats.blobs import Shape
from caffelike.graph.model import Step, Value
from caffelike.layers.arrays import ArrayBlob, Store
from caffelike.layers.base import Layer, SavedTensors
from caffelike.layers.dense import Parameter
from caffelike.layers.python import Python
from caffelike.layers.sources import DummyData, Input, MemoryData
from caffelike.net.interpreter import Interpreter, weighted_loss
from caffelike.net.module import Net
from caffelike.pycaffe.deferred import (
    RECENT_PASSES,
    PlainSegment,
    inference_segments,
    torch_segments,
)
from caffelike.pycaffe.weights import Weights
from caffelike.runtime import true_float32

_LONG_ROW, _SHORT_ROW = 2048, 1024


@dataclass(frozen=True)
class _Record:
    """A layer's forward pass, with autograd's graph of it."""

    bottoms: list[Tensor]
    tops: list[Tensor]


class Passes(Interpreter):
    def __init__(self, net: Net) -> None:
        super().__init__(net.graph, {})
        self.net = net
        self._numbers = {step: number for number, step in enumerate(net.graph.steps)}
        # By the first and last layer, the net's mode, and whether a backward pass is expected.
        self._segments: dict[tuple[int, int, bool, bool], list[PlainSegment]] = {}
        # The layers and segments of the last forward pass.
        self._span, self._current = (0, 0), list[PlainSegment]()
        self._runs_backward = any(step.runs_backward for step in net.graph.steps)
        self._goes_backward = self._has_learned = False
        self._plain_to_go = 0
        self._is_repeating = False
        self.compiles = False  # For one pass of a solver's.
        self.weights = Weights(net.graph, net.placement.device, before_moving=self._catch_up)
        self.blobs: dict[Value, ArrayBlob] = {}
        # By moment, such as "before_forward". Each is called with the layer's number.
        self.callbacks: dict[str, list[Callable[[int], object]]] = defaultdict(list)
        self._records: dict[Step, _Record] = {}
        self._shapes = {step: [value.shape for value in step.bottoms] for step in net.graph.steps}
        self._read = {value for step in net.graph.steps for value in step.bottoms}
        self._guarded = [s for s in net.graph.steps if type(s.layer).indices is not Layer.indices]
        stores: dict[object, Store] = defaultdict(Store)
        for step in net.graph.steps:
            self._add_tops(step, stores)
        self.move(net.placement.device)

    def _add_tops(self, step: Step, stores: dict[object, Store]) -> None:
        layer = step.layer
        for index, top in enumerate(step.tops):
            if step.is_in_place(index):
                blob = self.blobs[step.bottoms[index]]
                blob.reshape(*top.shape)
            elif isinstance(layer, Python):
                blob = layer.tops[index]
                stores[top.buffer] = blob.data_store
            else:
                blob = ArrayBlob(*top.shape, data_store=stores[top.buffer])
                if self._shares_diff(step):
                    blob.diff_store = self.blobs[step.bottoms[0]].diff_store
            self.blobs[top] = blob
            if top.loss_weight:
                blob.write_diff(top.loss_weight)
            if isinstance(layer, DummyData) and layer.fillers[index].type == "constant":
                blob.write_data(torch.full(top.shape, layer.fillers[index].value))

    def _shares_diff(self, step: Step) -> bool:
        """Reshape, Flatten and their like give another name to their bottom's diff too."""
        layer, stale = step.layer, self.graph.overwrites.gradients.get(step)
        if not layer.shares_memory or len(step.tops) != 1 or (stale and stale.lost):
            return False
        return layer.lends_gradient or step.propagates[0]

    def _catch_up(self) -> None:
        for segment in chain.from_iterable(self._segments.values()):
            segment.catch_up()

    def forget_records(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._records.pop(step, None)

    def move(self, device: torch.device) -> None:
        self._catch_up()
        self._records.clear()
        self._segments.clear()
        self._current = []
        self.weights.touch()
        self.weights.move(device)
        self.net.to(device)
        for blob in self.blobs.values():
            blob.data_store.move(device)
            blob.diff_store.move(device)

    def is_as_defined(self) -> bool:
        """Whether the net's own pass does the same: nothing that a script sets can enter it."""
        scripted = (Python, Input, DummyData, MemoryData, Parameter)
        losses = [value for value in self.blobs if value.loss_weight and value not in self._read]
        return (
            not any(self.callbacks.values())
            and not any(isinstance(step.layer, scripted) for step in self.graph.steps)
            and not self.weights.untrained_layers()
            and all(blob.dims == value.shape for value, blob in self.blobs.items())
            and all((self.blobs[at].read_diff() == at.loss_weight).all() for at in losses)
        )

    def reshape(self) -> None:
        with self.weights.in_use():
            for step in self.graph.steps:
                self.reshape_step(step)

    def reshape_anew(self, steps: Sequence[Step]) -> None:
        """Also the tops that a script has reshaped itself. A loss keeps the weights in its diff."""
        for step in steps:
            if not any(top.loss_weight for top in step.tops):
                self._shapes[step] = []
            self.reshape_step(step)

    def forward(self, first: int, last: int) -> Tensor:
        """Run these layers and those between. Return their part of the loss."""
        is_on_gpu = profile(self.net.placement).streams
        if not is_on_gpu:  # There the script's passes need every blob, so fusing would be wasted.
            self._plain_to_go = RECENT_PASSES if self._has_learned else 0
        with self.weights.in_use(), true_float32():
            segments = self._segments_of(first, last, learns=is_on_gpu and self._goes_backward)
            return self._take_forward(segments, (first, last), by_solver=False)

    def verify(self) -> None:
        """As `Net.verify`, without a visit to the layers that take no labels or indices."""
        for step in self._guarded:
            with error_context(step.place):
                step.guard.verify()

    def learn(self) -> Tensor:
        """A solver's forward and backward pass, in its precision. Return the loss."""
        span = 0, len(self.graph.steps) - 1
        with self.weights.in_use():
            segments = self._segments_of(*span, learns=not self._plain_to_go)
            self._plain_to_go, self._has_learned = max(self._plain_to_go - 1, 0), True
            loss = self._take_forward(segments, span, by_solver=True)
            self.compiles = False
            for segment in reversed(segments):
                segment.backward(by_solver=True)
        return loss

    def _segments_of(self, first: int, last: int, *, learns: bool) -> list[PlainSegment]:
        steps = self.graph.steps[first : last + 1]
        if any(self.callbacks.values()):
            return [PlainSegment(self, steps)]
        if (key := (first, last, self.net.training, learns)) not in self._segments:
            if learns or profile(self.net.placement).streams:
                self._segments[key] = list(torch_segments(self, steps, learns=learns))
            else:
                self._segments[key] = list(inference_segments(self, steps))
        return self._segments[key]

    def _take_forward(
        self, segments: list[PlainSegment], span: tuple[int, int], *, by_solver: bool
    ) -> Tensor:
        # A layer's backward pass needs the record of its last forward pass.
        if segments is not self._current and self._runs_backward:
            self._catch_up()
        self._span, self._current = span, segments
        self.loss = self.net.placement.new_zeros(())
        for segment in segments:
            segment.forward(by_solver=by_solver)
        return self.loss

    def visit(self, step: Step) -> None:
        self._call_back("before_forward", self._numbers[step])
        if not isinstance(step.layer, Python):  # That reshapes in the same call.
            self.reshape_step(step)
        self._forward(step)
        for top in filter(lambda top: top.loss_weight, step.tops):
            self.add_loss(self.loss_of(top))
        self._call_back("after_forward", self._numbers[step])

    def backward(self, last: int, first: int) -> None:
        """Replace the diffs of the bottoms, and add to those of the parameters."""
        self._goes_backward = True
        with self.weights.in_use(), true_float32():
            if (first, last) == self._span and self._current and not any(self.callbacks.values()):
                for segment in reversed(self._current):
                    segment.backward(by_solver=False)
            else:
                self._catch_up()
                self.run_backward(self.graph.steps[first : last + 1])

    def run_backward(self, steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            self._call_back("before_backward", self._numbers[step])
            if step.runs_backward:
                self._backward(step)
            self._call_back("after_backward", self._numbers[step])

    def repeat(self, steps: Sequence[Step], *, backward: bool) -> None:
        """Fill the blobs of a pass that has been taken, and leave the parameters' diffs alone."""
        self._is_repeating = True
        try:
            with true_float32(), torch.inference_mode(False):
                for step in steps:
                    self._forward(step)
                for step in reversed(steps if backward else ()):
                    if step.runs_backward:
                        self._backward(step)
        finally:
            self._is_repeating = False

    def _call_back(self, moment: str, number: int) -> None:
        for callback in self.callbacks[moment]:
            with self.weights.lent():
                callback(number)

    def _of(self, values: Sequence[Value]) -> list[ArrayBlob]:
        return [self.blobs[value] for value in values]

    def reshape_step(self, step: Step) -> None:
        layer, bottoms, tops = step.layer, self._of(step.bottoms), self._of(step.tops)
        if isinstance(layer, Python):
            with self._users_turn(step):
                layer.user.reshape(bottoms, tops)
        elif (shapes := [blob.dims for blob in bottoms]) != self._shapes[step]:
            self._shapes[step] = []
            with error_context(step.place):
                self._reshape_tops(step, layer.reshape(*shapes))
            self._shapes[step] = shapes

    def _reshape_tops(self, step: Step, shapes: list[Shape]) -> None:
        for value, shape in zip(step.tops, shapes, strict=True):
            self.blobs[value].reshape(*shape)
            if value.loss_weight and shape:
                self.blobs[value].write_diff(value.loss_weight)

    def _forward(self, step: Step) -> None:
        layer, tops = step.layer, self._of(step.tops)
        if isinstance(layer, Python):
            with self._users_turn(step):
                layer.user._reshape_and_forward(self._of(step.bottoms), tops)
        elif isinstance(layer, DummyData):
            # Constant tops are filled only once, so scripts use them as inputs.
            layer.shapes = [blob.dims for blob in tops]
            for blob, filler, tensor in zip(tops, layer.fillers, layer.forward(), strict=True):
                if filler.type != "constant":
                    blob.write_data(tensor)
        elif not isinstance(layer, Input):
            self._records.pop(step, None)
            if step.module.training and not self._is_repeating:  # It may keep statistics.
                for blob in self.weights.of_step[step]:
                    blob.data_store.touch()
            record = self._record(step)
            if isinstance(layer, Parameter):
                self._show_weights(step)
            for blob, tensor in zip(tops, record.tops, strict=True):
                blob.write_data(tensor)
            if step.runs_backward:
                self._records[step] = record

    def _show_weights(self, step: Step) -> None:
        """A Parameter's top is its weights, unless an in-place layer would spoil them."""
        values = [value for value in self.blobs if value.buffer == step.tops[0].buffer]
        if len({value.name for value in values}) == len(values):
            for value in values:
                self.blobs[value].data_store = self.weights.of_step[step][0].data_store

    @contextmanager
    def _users_turn(self, step: Step) -> Iterator[None]:
        """The user's exceptions reach their script as they are."""
        try:
            with self.weights.lent():
                yield
        except Exception as error:
            error.add_note(f"(in {step.place})")
            raise

    def read(self, step: Step) -> list[Tensor]:
        bottoms = []
        for index, value in enumerate(step.bottoms):
            tensor = self.blobs[value].read_data()
            overwritten = step.is_in_place(index) or value.buffer in self.graph.overwrites.buffers
            tensor = tensor.clone() if overwritten and step.runs_backward else tensor.data
            bottoms.append(tensor.requires_grad_(step.runs_backward and step.propagates[index]))
        return bottoms

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """The blobs share their memory as Caffe's do, so aliasing needs no more care."""
        if not self._is_repeating:
            self.weights.require_sizes(step)
        return _long_row_product(step, bottoms) or step.run(bottoms)

    def require_weights(self, step: Step) -> None:
        with error_context(step.place):
            self.weights.require_sizes(step)

    def _record(self, step: Step) -> _Record:
        # Saved through hooks, a tensor may change before the backward pass, as it may in Caffe.
        as_they_are = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        bottoms = self.read(step)
        with torch.set_grad_enabled(step.runs_backward), as_they_are:
            return _Record(bottoms, self.run_step(step, bottoms))

    def loss_of(self, value: Value) -> Tensor:
        """A loss's weight is kept in its diff, where a script may change it."""
        blob = self.blobs[value]
        if value in self._read:
            return weighted_loss(value, blob.read_data())
        return (blob.read_data() * blob.read_diff()).sum()

    def _backward(self, step: Step) -> None:
        layer, bottoms = step.layer, self._of(step.bottoms)
        if isinstance(layer, Python):
            with self._users_turn(step):
                layer.user.backward(self._of(step.tops), list(step.propagates), bottoms)
            return
        learners = [] if self._is_repeating else step.learners()
        if not (learners or any(step.propagates)):
            return
        gradients = self._gradients(step, learners)
        for weight, gradient in zip(learners, gradients[len(bottoms) :], strict=True):
            if gradient is not None:
                self.weights.add_to_diff(weight, gradient)
        for value, wanted, gradient in zip(step.bottoms, step.propagates, gradients, strict=False):
            if wanted:
                total = 0 if gradient is None else gradient.reshape(self.blobs[value].dims)
                self.blobs[value].write_diff(
                    total + value.loss_weight if value.loss_weight else total
                )

    def _gradients(self, step: Step, learners: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Of the bottoms, and then of the `learners`."""
        for blob in self._of(step.bottoms):
            blob.data_store.push()  # The record reads this memory, where a script may have written.
        record = self._records.get(step) or self._record(step)
        arriving = [blob.read_diff() for blob in self._of(step.tops)]
        self._require_differentiable(step, record)
        stale = self.graph.overwrites.gradients.get(step)
        if stale and stale.lost:
            return [None] * (len(step.bottoms) + len(learners))
        if stale and step.layer.replayable:
            bottoms = [
                self.blobs[value].read_data() if index in stale.bottoms else tensor.detach()
                for index, (value, tensor) in enumerate(
                    zip(step.bottoms, record.bottoms, strict=True)
                )
            ]
            top = self.blobs[step.tops[0]].read_data() if stale.top else record.tops[0].detach()
            with torch.no_grad():
                saved = SavedTensors(
                    bottoms, top, arriving, record.bottoms[0].detach(), step.module
                )
                if by_formula := step.layer.backward(saved):
                    return by_formula
            record = self._record(step)
        return _differentiate(record, arriving, learners)

    def _require_differentiable(self, step: Step, record: _Record) -> None:
        then = [tensor.shape for tensor in (*record.bottoms, *record.tops)]
        with error_context(step.place):
            require(
                then == [blob.dims for blob in self._of([*step.bottoms, *step.tops])],
                "its blobs were reshaped after its forward pass; run forward again",
            )
            for index, value in enumerate(step.bottoms):
                require(
                    not step.propagates[index] or step.layer.has_gradient(index),
                    f"{step.spec.type} has no gradient for bottom {value.name!r}",
                )


def _long_row_product(step: Step, bottoms: Sequence[Tensor]) -> list[Tensor] | None:
    """An InnerProduct of one item in parts, since one long sum rounds four times as much.

    Scripts, BVLC's on fine-tuning for one, assert that an item scores alone as it does in a batch.
    """
    if type(dense := step.module) is not nn.Linear or step.runs_backward or step.has_views:
        return None
    [x] = step.adapt(bottoms)
    if not (x.is_cpu and x.shape == (1, dense.in_features) and x.numel() >= _LONG_ROW):
        return None
    parts = zip(x.split(_SHORT_ROW, 1), dense.weight.split(_SHORT_ROW, 1), strict=True)
    top = torch.stack([F.linear(*part) for part in parts]).sum(0)
    return [top if dense.bias is None else top + dense.bias]


def _differentiate(
    record: _Record, arriving: Sequence[Tensor], learners: Sequence[Tensor]
) -> list[Tensor | None]:
    inputs = [*record.bottoms, *learners]
    pairs = [pair for pair in zip(record.tops, arriving, strict=True) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    tops, gradients = zip(*pairs, strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    # Kept, since scripts take many backward passes after one forward pass.
    found = torch.autograd.grad(tops, wanted, gradients, retain_graph=True, allow_unused=True)
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(tensor) for tensor in inputs]
