"""Running layers at once, and filling a blob only if the script looks at it.

A segment of layers runs in onnxruntime, with the fusions of `train`, or as CUDA graphs. It writes
the blobs that other layers use, and those that the script has lately looked at. Just before
anything reads or changes another blob, it catches up: it takes that pass again a layer at a time,
from the weights and inputs that it had then.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from caffelike.devices import profile
from caffelike.export.session import OnnxSession
from caffelike.formats.blobs import Shape
from caffelike.graph.model import Step, Value
from caffelike.layers.arrays import ArrayBlob, Store
from caffelike.layers.base import Impure
from caffelike.net.capture.backend import Function
from caffelike.net.capture.runs import LayerRun, Masks, can_capture, copies, drops, inputs_of
from caffelike.net.fusions import is_ordinary
from caffelike.net.segments import Segment, find_segments
from caffelike.solvers.memory import memory_of

if TYPE_CHECKING:
    from caffelike.pycaffe.passes import Passes

# For so many passes, a script is expected to do again what it has just done.
RECENT_PASSES = 8


class _SavedState:
    """What a segment's layers work on, at one time."""

    def __init__(
        self, steps: Iterable[Step], weights: Sequence[Tensor], spare: "_SavedState | None" = None
    ) -> None:
        """It may take over a `spare` one's memory, since allocating takes longer than copying."""
        self._weights = weights
        if weights and spare and spare._weights is weights:
            self._copies: Sequence[Tensor] = spare._copies
            with torch.no_grad():
                torch._foreach_copy_(list(self._copies), list(weights))
        else:
            self._copies = copies(weights)
        self._states = [(step, state) for step in steps if (state := step.state()) is not None]
        self.contents: dict[Store, Tensor] = {}
        self.dims: dict[ArrayBlob, Shape] = {}

    @property
    def has_weights(self) -> bool:
        return bool(self._weights)

    def restore(self) -> None:
        for store, values in self.contents.items():
            store.tensor[: values.numel()].copy_(values.flatten())
            store.pull()
        for blob, dims in self.dims.items():
            blob.dims = dims
        for weight, values in zip(self._weights, self._copies, strict=True):
            weight.data.copy_(values)
        for step, state in self._states:
            step.restore(state)


@dataclass
class _Pending:
    """All that it takes to repeat a pass, and the stores that wait for that, with their sizes."""

    start: _SavedState
    masks: Masks = field(default_factory=dict)
    stale_data: dict[Store, int] = field(default_factory=dict)
    # It is None until the backward pass.
    stale_diffs: dict[Store, int] | None = None
    # What the pass has written into blobs, and its backward pass while that can still be taken.
    written: dict[Value, Tensor] = field(default_factory=dict)
    backward: Function | None = None


class PlainSegment:
    """Its layers go one at a time, and fill all their blobs."""

    def __init__(self, passes: "Passes", steps: Sequence[Step]) -> None:
        self._passes, self._steps = passes, steps

    def forward(self, *, by_solver: bool) -> None:
        self._passes.run(self._steps)

    def backward(self, *, by_solver: bool) -> None:
        self._passes.run_backward(self._steps)

    def catch_up(self) -> None:
        """Fill the blobs that were left out."""


class _DeferringSegment(PlainSegment):
    """While a script touches the same blobs, a pass visits only those and the segment's ends."""

    def __init__(self, passes: "Passes", steps: Sequence[Step], *, learns: bool) -> None:
        super().__init__(passes, steps)
        blobs, made = passes.blobs, [top for step in steps for top in step.tops]
        self._inputs = inputs_of(steps)
        self._blobs = list(dict.fromkeys(blobs[value] for value in (*self._inputs, *made)))
        learning = [step for step in steps if learns and step.runs_backward]
        propagated = dict.fromkeys(
            value
            for step in learning
            for value, wanted in zip(step.bottoms, step.propagates, strict=True)
            if wanted
        )
        # The values at which the backward pass starts, from what their diffs hold.
        self._ends = [top for step in learning for top in step.tops if top not in propagated]
        self._losses = [value for value in made if value.loss_weight]
        self._runs_backward = any(step.runs_backward for step in steps)
        # Each store that the steps write, and the value whose data or diff it is left with.
        changed = [step for step in steps if not step.layer.shares_memory]
        self._data = {blobs[top].data_store: top for step in changed for top in step.tops}
        self._diffs = {blobs[value].diff_store: value for value in reversed(propagated)}
        others = set(passes.graph.steps).difference(steps)
        used = [blobs[value] for step in others for value in (*step.bottoms, *step.tops)]
        used += [blobs[value] for value in (*passes.graph.outputs, *self._ends, *self._losses)]
        self._always = {store for blob in used for store in (blob.data_store, blob.diff_store)}
        self._stateful = [step for step in steps if step.state() is not None]
        self._weights: list[Tensor] = []
        # The stores that the script has lately looked at, and for how many passes they are filled.
        self._recent: dict[Store, int] = {}
        self._shown_data: list[Value] = []
        self._shown_diffs: list[Value] = []
        self._stale_data: dict[Store, int] = {}
        self._stale_diffs: dict[Store, int] = {}
        self._dims: list[Shape] = []
        self._reshapes = self._weights_version = -1
        self._is_watching_blobs = self._is_watching_weights = False
        # The last pass, and before it the last that went backward, whose diffs still count.
        self._pending: list[_Pending] = []
        self._spare: _SavedState | None = None

    def _take(self, *, by_solver: bool) -> _Pending | None:
        """Run the steps at once, and write the shown data. None leaves them to the caller."""
        raise NotImplementedError

    def _take_up_weights(self) -> None:
        """They are new, or have moved or changed their shapes."""
        for step in self._steps:
            self._passes.require_weights(step)
        self._weights = [*dict.fromkeys(x for step in self._steps for x in step.given.values())]

    def forward(self, *, by_solver: bool) -> None:
        # A solver's backward pass follows at once, and replaces all the diffs.
        self._spare = self._pending[-1].start if by_solver and self._pending else None
        self._pending = [p for p in self._pending if not (by_solver or p.stale_diffs is None)]
        if self._weights_version != self._passes.weights.version:
            self._take_up_weights()
            self._weights_version = self._passes.weights.version
        self._choose_shown()
        if pending := self._take(by_solver=by_solver):
            pending.stale_data = self._stale_data
            self._pending.append(pending)
        else:
            self.catch_up()
            super().forward(by_solver=by_solver)

    def _choose_shown(self) -> None:
        """A look at a stale blob ends the watch, so until then only the recent ones can be seen."""
        recent = {store: left - 1 for store, left in self._recent.items() if left > 1}
        for store in self._recent if self._is_watching_blobs else (*self._data, *self._diffs):
            if store.was_seen or store.is_lent:
                store.was_seen, recent[store] = False, RECENT_PASSES
        if recent.keys() != self._recent.keys() or not self._is_watching_blobs:
            self._stop_watching_blobs()
            shown = self._always | recent.keys()
            self._shown_data = [value for store, value in self._data.items() if store in shown]
            self._shown_diffs = [value for store, value in self._diffs.items() if store in shown]
        self._recent = recent

    def _watch_blobs(self) -> None:
        """Give the blobs their shapes, and have the stale ones call `catch_up`."""
        if self._reshapes != ArrayBlob.reshapes:
            if [blob.dims for blob in self._blobs] != self._dims:
                self._passes.reshape_anew(self._steps)
                self._dims = [blob.dims for blob in self._blobs]
            self._reshapes = ArrayBlob.reshapes
            self._stop_watching_blobs()
        if self._is_watching_blobs:
            return
        self._stale_data, self._stale_diffs = (
            {s: s.capacity for s in stores if s not in self._always and s not in self._recent}
            for stores in (self._data, self._diffs)
        )
        for store in (*self._data, *self._diffs):
            store.touch()  # A pass over another range of layers may have left it stale.
        for store in (*self._stale_data, *self._stale_diffs):
            store.watchers.add(self.catch_up)
        self._passes.forget_records(self._steps)
        self._is_watching_blobs = True

    def _stop_watching_blobs(self) -> None:
        for store in (*self._stale_data, *self._stale_diffs) if self._is_watching_blobs else ():
            store.watchers.discard(self.catch_up)
        self._is_watching_blobs = False

    def _watch_weights(self) -> bool:
        """False while the script holds a view of them, since it could write unnoticed."""
        if not self._is_watching_weights:
            of_step = self._passes.weights.of_step
            stores = [blob.data_store for step in self._steps for blob in of_step[step]]
            if any(store.is_lent for store in stores):
                return False
            for store in stores:
                store.watchers.add(self._before_weights_change)
            self._is_watching_weights = True
        return True

    def _before_weights_change(self) -> None:
        self._is_watching_weights = False
        for pending in self._pending:
            pending.backward = None
        if not all(pending.start.has_weights for pending in self._pending):
            self.catch_up()

    def _start(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> _SavedState:
        start, self._spare = _SavedState(self._stateful, weights, self._spare), None
        for value, tensor in zip(self._inputs, inputs, strict=True):
            blob = self._passes.blobs[value]
            start.contents[blob.data_store], start.dims[blob] = tensor, tuple(tensor.shape)
        return start

    def backward(self, *, by_solver: bool) -> None:
        if self._runs_backward:
            self.catch_up()
            super().backward(by_solver=by_solver)

    def catch_up(self) -> None:
        self._stop_watching_blobs()
        pending, self._pending = self._pending, []
        for each in pending:
            self._repeat(each)

    def _repeat(self, pending: _Pending) -> None:
        has_backward, weights = pending.stale_diffs is not None, pending.start.has_weights
        if weights:
            self._passes.weights.touch()
        now = _SavedState(self._stateful, self._weights if weights else [])
        now.dims = {blob: blob.dims for blob in self._blobs}
        stale = pending.stale_data | (pending.stale_diffs or {})
        stores = {blob.data_store for blob in self._blobs}
        stores |= {blob.diff_store for blob in self._blobs if has_backward}
        for store in stores:
            if stale.get(store) != store.capacity:  # Once grown it is zeros, as in Caffe.
                store.touch()
                store.push()
                now.contents[store] = store.tensor.clone()
        try:
            pending.start.restore()
            for module, mask in pending.masks.items():
                module.next_mask = mask
            self._passes.repeat(self._steps, backward=has_backward)
        finally:
            now.restore()


class _SessionSegment(_DeferringSegment):
    """It runs in onnxruntime, once that pays."""

    def __init__(self, passes: "Passes", segment: Segment) -> None:
        super().__init__(passes, segment.steps, learns=False)
        self._segment = segment

    def _take(self, *, by_solver: bool) -> _Pending | None:
        if not self._watch_weights():
            return None
        blobs = self._passes.blobs
        # NumPy copies here, since torch's threads would go on spinning on the session's cores.
        inputs = {v: torch.from_numpy(blobs[v].read_data().numpy().copy()) for v in self._inputs}
        if (found := self._segment.run(inputs, self._shown_data)) is None:
            return None
        self._watch_blobs()
        for value in self._shown_data:
            blobs[value].read_data().numpy()[...] = found[value].numpy()
            blobs[value].data_store.pull()
        return _Pending(self._start(list(inputs.values()), []))

    def _before_weights_change(self) -> None:
        super()._before_weights_change()
        self._segment.reset()


class _TorchSegment(_DeferringSegment):
    """It runs with its fusions under one graph of autograd, and on a GPU as CUDA graphs."""

    def __init__(self, passes: "Passes", steps: Sequence[Step], *, learns: bool) -> None:
        super().__init__(passes, steps, learns=learns)
        device = passes.net.placement.device
        has_graphs = profile(device).streams and all(map(can_capture, steps))
        self._memory = memory_of(device) if has_graphs else 0
        self._is_training = any(step.module.training for step in steps)
        # By the values whose data and diffs they give. The last is the one in use.
        self._runs: dict[object, LayerRun] = {}

    def _take_up_weights(self) -> None:
        super()._take_up_weights()
        self._runs.clear()  # A graph holds the weights' addresses.

    def _choose_run(self) -> LayerRun:
        shown = tuple(self._shown_data), tuple(self._shown_diffs)
        self._runs[shown] = run = self._runs.pop(shown, None) or LayerRun(
            self._passes.graph, self._steps, *shown, self._ends, memory=self._memory
        )
        if len(self._runs) > RECENT_PASSES:
            del self._runs[next(iter(self._runs))]
        return run

    def _take(self, *, by_solver: bool) -> _Pending:
        passes, blobs = self._passes, self._passes.blobs
        inputs = [blobs[value].read_data().clone() for value in self._inputs]
        if self._is_training:  # Its layers may keep statistics.
            passes.weights.touch()
        self._watch_blobs()
        is_watched = not by_solver and self._watch_weights()
        keeps_weights = is_watched and not (self._is_training or self._ends)
        pending = _Pending(self._start(inputs, [] if keeps_weights else self._weights))
        self._run = run = self._choose_run()
        # If no layer follows, nothing can come between a solver's two passes.
        is_last = self._steps[-1] is passes.graph.steps[-1]
        arriving = [
            blobs[v].read_diff() for v in run.ends if by_solver and is_last and self._memory
        ]
        # On a GPU, a script's views of the weights are copied back before the backward pass.
        result = run.forward(inputs, arriving, may_change=not by_solver, compiles=passes.compiles)
        pending.masks, pending.written = result.masks, dict(zip(run.data, result.data, strict=True))
        if run.ends and (by_solver or is_watched):
            pending.backward = result.backward
        for value, tensor in pending.written.items():
            blobs[value].write_data(tensor)
        for value in self._losses:
            passes.add_loss(passes.loss_of(value))
        return pending

    def backward(self, *, by_solver: bool) -> None:
        pending = self._pending[-1] if self._pending else None
        if not (pending and pending.backward and (by_solver or self._is_as_left(pending))):
            super().backward(by_solver=by_solver)
            return
        run, blobs = self._run, self._passes.blobs
        arriving = [blobs[value].read_diff().clone() for value in run.ends]
        for value, diff in zip(run.ends, arriving, strict=True):
            pending.start.contents[blobs[value].diff_store] = diff
        gradients, pending.backward, pending.written = pending.backward(*arriving), None, {}
        pending.stale_diffs, self._pending = self._stale_diffs, [pending]
        for value, gradient in zip(run.diffs, gradients, strict=False):
            blobs[value].write_diff(gradient.reshape(blobs[value].dims))
        for weight, gradient in zip(run.weights, gradients[len(run.diffs) :], strict=True):
            self._passes.weights.add_to_diff(weight, gradient, is_spare=True)

    def _is_as_left(self, pending: _Pending) -> bool:
        """Caffe's backward pass takes up what a script has written since the forward pass."""
        blobs = self._passes.blobs
        inputs = {v: pending.start.contents[blobs[v].data_store] for v in self._inputs}
        then = {v: x for v, x in inputs.items() if blobs[v].data_store not in self._data}
        return (
            self._weights_version == self._passes.weights.version
            and self._reshapes == ArrayBlob.reshapes
            and all(
                torch.equal(blobs[v].read_data(), x) for v, x in (then | pending.written).items()
            )
        )


def inference_segments(passes: "Passes", steps: Sequence[Step]) -> Iterator[PlainSegment]:
    """For a script's own passes on the CPU, where only onnxruntime is worth deferring for."""
    for runs_backward, group in groupby(steps, lambda step: step.runs_backward):
        run = list(group)
        if runs_backward:
            yield PlainSegment(passes, run)
            continue
        for segment in find_segments(passes.graph, run, OnnxSession):
            if segment.opener:
                yield _SessionSegment(passes, segment)
            else:
                yield PlainSegment(passes, segment.steps)


def torch_segments(
    passes: "Passes", steps: Sequence[Step], *, learns: bool
) -> Iterator[PlainSegment]:
    """Unless they `learn`, a backward pass goes a layer at a time."""
    fusable, is_on_gpu = _fusable(passes), profile(passes.net.placement).streams
    for (fuses, _), run in groupby(steps, lambda s: (s in fusable, is_on_gpu and can_capture(s))):
        if fuses:
            yield _TorchSegment(passes, list(run), learns=learns)
        else:
            yield PlainSegment(passes, list(run))


def _fusable(passes: "Passes") -> set[Step]:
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
        if drops(step) or not (step.layer.draws and step.module.training)
        if not any(value.loss_weight and value in read for value in (*step.bottoms, *step.tops))
    }
