"""A solver's passes at the speed of `train`, which fill a blob only if the script looks at it.

A segment of layers runs with its fusions, under one graph of autograd. It writes the blobs that
other layers use, and those that the script has lately looked at. Just before anything reads or
changes another blob, the segment takes that pass again a layer at a time, from the weights and
inputs that it had then.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby

import torch
from torch import Tensor

from caffelike.graph.model import Step, Value
from caffelike.layers.arrays import ArrayBlob, Store
from caffelike.layers.base import Impure
from caffelike.layers.dropout import SeededDropout
from caffelike.net.fusions import find_fusions, is_ordinary
from caffelike.net.interpreter import Interpreter
from caffelike.pycaffe.passes import Passes
from caffelike.runtime import true_float32

# For so many passes, a script is expected to do again what it has just done.
_HABIT = 8


class FusedPasses:
    def __init__(self, passes: Passes) -> None:
        self._passes, self._plain_to_go = passes, 0
        self._parts: list[_Segment | _PlainSegment] = [
            (_Segment if suits else _PlainSegment)(passes, list(steps))
            for suits, steps in groupby(passes.graph.steps, _fusable(passes).__contains__)
        ]

    def learn(self) -> Tensor:
        """A forward and a backward pass. Return the loss."""
        passes, last = self._passes, len(self._passes.graph.steps) - 1
        passes.watchers.discard(self._give_way)
        if self._plain_to_go or any(passes.callbacks.values()):
            self._catch_up()
            self._plain_to_go = max(self._plain_to_go - 1, 0)
            loss = passes.forward(0, last)
            passes.backward(last, 0)
            passes.watchers.add(self._give_way)
            return loss
        passes.watchers.add(self._give_way)
        passes.loss = passes.net.placement.new_zeros(())
        with passes.weights.in_use(), true_float32():
            passes.weights.touch()
            for part in self._parts:
                part.forward()
            loss = passes.loss
            for part in reversed(self._parts):
                part.backward()
        return loss

    def _give_way(self) -> None:
        """A script that takes passes of its own needs every blob, so fusing would be wasted."""
        self._catch_up()
        self._plain_to_go = _HABIT

    def _catch_up(self) -> None:
        for part in self._parts:
            if isinstance(part, _Segment):
                part.catch_up()


def _fusable(passes: Passes) -> set[Step]:
    """The steps that can be taken again, and whose diffs are the gradients that autograd has."""
    graph, blobs = passes.graph, passes.blobs
    read = {value for step in graph.steps for value in step.bottoms}
    learning = {top for step in graph.steps if step.runs_backward for top in step.tops}

    def leaves_diff_unchanged(step: Step) -> bool:
        own = {blobs[top].diff_store for top in step.tops}
        return any(
            value in learning and not wanted and blobs[value].diff_store in own
            for value, wanted in zip(step.bottoms, step.propagates, strict=True)
        )

    return {
        step
        for step in graph.steps
        if step.bottoms and is_ordinary(step, graph) and step.layer.varying_axis is None
        if not isinstance(step.layer, Impure) and not leaves_diff_unchanged(step)
        if not step.layer.draws or isinstance(step.module, SeededDropout)
        if not any(value.loss_weight and value in read for value in (*step.bottoms, *step.tops))
    }


class _PlainSegment:
    def __init__(self, passes: Passes, steps: list[Step]) -> None:
        self.forward = partial(passes.run, steps)
        self.backward = partial(passes.run_backward, steps)


class _Moment:
    """What a segment's layers work on, at one time."""

    def __init__(self, steps: Iterable[Step], weights: Iterable[Tensor]) -> None:
        self._weights = [(weight.data, weight.detach().clone()) for weight in weights]
        self._states = [(step, state) for step in steps if (state := step.state()) is not None]
        self.contents: dict[Store, Tensor] = {}

    def keep(self, store: Store, values: Tensor) -> Tensor:
        self.contents[store] = copy = values.detach().clone()
        return copy

    def restore(self) -> None:
        for store, values in self.contents.items():
            store.tensor[: values.numel()].copy_(values.flatten())
            store.pull()
        for weight, values in self._weights:
            weight.copy_(values)
        for step, state in self._states:
            step.restore(state)


@dataclass
class _Pending:
    """All that it takes to repeat a pass, and the stores that wait for that, with their sizes."""

    start: _Moment
    masks: dict[SeededDropout, Tensor] = field(default_factory=dict)
    dims: dict[ArrayBlob, tuple[int, ...]] = field(default_factory=dict)
    stale: dict[Store, int] = field(default_factory=dict)
    has_backward: bool = False


class _Segment:
    def __init__(self, passes: Passes, steps: list[Step]) -> None:
        self._passes, self._steps, blobs = passes, steps, passes.blobs
        made = dict.fromkeys(top for step in steps for top in step.tops)
        self._inputs = [value for step in steps for value in step.bottoms if value not in made]
        self._blobs = list(dict.fromkeys(blobs[value] for value in (*self._inputs, *made)))
        propagated = dict.fromkeys(
            value
            for step in steps
            for value, wanted in zip(step.bottoms, step.propagates, strict=True)
            if wanted and step.runs_backward
        )
        # The values at which the backward pass starts, from what their diffs hold.
        learning = [top for step in steps if step.runs_backward for top in step.tops]
        self._ends = [value for value in learning if value not in propagated]
        # Each store that the steps write, and the value whose data or diff it is left with.
        changed = [step for step in steps if not step.layer.shares_memory()]
        self._data = {blobs[top].data_store: top for step in changed for top in step.tops}
        self._diffs = {blobs[value].diff_store: value for value in reversed(propagated)}
        others = set(passes.graph.steps).difference(steps)
        used = [blobs[value] for step in others for value in (*step.bottoms, *step.tops)]
        used += [blobs[value] for value in passes.graph.outputs]
        self._always = {store for blob in used for store in (blob.data_store, blob.diff_store)}
        self._always |= {blobs[value].diff_store for value in self._ends}
        self._seen_in_pass: dict[Store, int] = {}
        self._number = 0
        self._stateful = [step for step in steps if step.state() is not None]
        self._fusions = cache(partial(find_fusions, passes.graph, with_winograd=True))
        self._weights: list[Tensor] = []
        self._pending: _Pending | None = None
        self._pass: _FusedPass | None = None

    def _shown(self, stores: dict[Store, Value]) -> set[Value]:
        for store in stores:
            if store.was_seen or store.is_lent:
                store.was_seen, self._seen_in_pass[store] = False, self._number
        recent = {store for store, n in self._seen_in_pass.items() if self._number - n < _HABIT}
        return {stores[store] for store in (self._always | recent) & stores.keys()}

    def forward(self) -> None:
        passes, blobs = self._passes, self._passes.blobs
        self._drop()
        self._number += 1
        self._weights = [*dict.fromkeys(x for step in self._steps for x in step.given.values())]
        pending = _Pending(_Moment(self._stateful, self._weights))
        data, diffs = self._shown(self._data), self._shown(self._diffs)
        fused = _FusedPass(passes, data, diffs, self._ends, pending.masks)
        fused.fusions = self._fusions(kept=frozenset([*data, *diffs, *self._inputs, *self._ends]))
        for value in self._inputs:
            blob = blobs[value]
            fused.tensors[value] = pending.start.keep(blob.data_store, blob.read_data())
            pending.dims[blob] = blob.dims
        for store in (*self._data, *self._diffs):
            store.touch()  # A script's inference may have left it stale.
        fused.run(self._steps)
        self._pass, self._pending = fused, pending
        self._defer(store for store, value in self._data.items() if value not in data)

    def backward(self) -> None:
        passes, fused, pending = self._passes, self._pass, self._pending
        if fused is None or pending is None:  # A Python layer has looked.
            passes.run_backward(self._steps)
            return
        self._pass, pending.has_backward = None, True
        arriving = {
            value: pending.start.keep(blob.diff_store, blob.read_diff())
            for value in self._ends
            for blob in [passes.blobs[value]]
        }
        fused.backward(arriving, [weight for weight in self._weights if weight.requires_grad])
        self._defer(store for store, value in self._diffs.items() if value not in fused.diffs)

    def _defer(self, stores: Iterable[Store]) -> None:
        assert self._pending is not None
        for store in stores:
            self._pending.stale[store] = store.capacity
            store.watchers.add(self.catch_up)

    def _drop(self) -> None:
        for store in self._pending.stale if self._pending else ():
            store.watchers.discard(self.catch_up)
        self._pass = self._pending = None

    def catch_up(self) -> None:
        pending = self._pending
        if pending is None:
            return
        self._drop()
        self._passes.weights.touch()
        now, dims = _Moment(self._stateful, self._weights), {b: b.dims for b in self._blobs}
        for store in {store for b in self._blobs for store in (b.data_store, b.diff_store)}:
            if pending.stale.get(store) != store.capacity:  # Once grown it is zeros, as in Caffe.
                store.touch()
                store.push()
                now.keep(store, store.tensor)
        try:
            pending.start.restore()
            for blob, shape in pending.dims.items():
                blob.dims = shape
            for module, mask in pending.masks.items():
                module.next_mask = mask
            self._passes.repeat(self._steps, backward=pending.has_backward)
        finally:
            now.restore()
            for blob, shape in dims.items():
                blob.dims = shape


class _FusedPass(Interpreter):
    """It writes the `data` and `diffs` of these values into their blobs."""

    def __init__(
        self,
        passes: Passes,
        data: Collection[Value],
        diffs: Collection[Value],
        ends: Collection[Value],
        masks: dict[SeededDropout, Tensor],
    ) -> None:
        super().__init__(passes.graph, {})
        self._passes, self._data, self.diffs, self._masks = passes, data, diffs, masks
        self._ends: dict[Value, Tensor | None] = dict.fromkeys(ends)
        self._gradients: dict[Value, Tensor] = {}

    def visit(self, step: Step) -> None:
        passes, module = self._passes, step.module
        passes.reshape_step(step)
        if step.layer.declared:
            passes.require_weights(step)
        with torch.set_grad_enabled(step.runs_backward):
            bottoms = self.read(step)
            if isinstance(module, SeededDropout) and module.training:
                mask = module.draw(bottoms[0].shape, bottoms[0].device)
                module.next_mask = self._masks[module] = mask
            tops = self.run_step(step, bottoms)
        for value, tensor in zip(step.tops, tops, strict=True):
            self.tensors[value], blob = tensor, passes.blobs[value]
            if value in self._ends:
                self._ends[value] = tensor
            if value in self._data:
                blob.write_data(tensor)
            elif blob.dims != tensor.shape:
                blob.reshape(*tensor.shape)
            if value.loss_weight:
                passes.add_loss(passes.loss_of(value))

    def read(self, step: Step) -> list[Tensor]:
        bottoms = []
        for value, wanted in zip(step.bottoms, step.propagates, strict=True):
            tensor = self.tensors.pop(value)
            if value in self.diffs:
                if not tensor.requires_grad:
                    tensor = tensor.detach().requires_grad_()
                tensor = tensor.view_as(tensor)  # A Split's tops are one tensor.
                tensor.register_hook(partial(self._gradients.__setitem__, value))
            bottoms.append(tensor if wanted or not tensor.requires_grad else tensor.detach())
        return bottoms

    def backward(self, arriving: dict[Value, Tensor], learners: Sequence[Tensor]) -> None:
        ends = {v: top for v, top in self._ends.items() if top is not None and top.requires_grad}
        if ends:
            torch.autograd.backward(list(ends.values()), [arriving[value] for value in ends])
        for weight in learners:
            if weight.grad is not None:
                self._passes.weights.add_to_diff(weight, weight.grad, is_spare=True)
                weight.grad = None
        for value in self.diffs:
            blob, gradient = self._passes.blobs[value], self._gradients.get(value)
            blob.write_diff(0 if gradient is None else gradient.reshape(blob.dims))
