"""Forward passes that compute a blob only if the script looks at it.

A segment's session gives the blobs that later layers read, and those that the script has lately
looked at. The others are computed a layer at a time, just before anything reads or changes them
or the weights that they depend on.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from caffelike.export.session import OnnxSession
from caffelike.formats.blobs import Array, Shape
from caffelike.graph.model import Step, Value
from caffelike.layers.arrays import Store
from caffelike.net.segments import Segment, Tensors, find_segments

if TYPE_CHECKING:
    from caffelike.pycaffe.passes import Passes


class LazySegment:
    def __init__(self, passes: "Passes", segment: Segment) -> None:
        self._passes, self._segment, self._blobs = passes, segment, passes.blobs
        given = {self._blobs[value].data_store for value in segment.inputs}
        changed = [step for step in segment.steps if not step.layer.shares_memory()]
        # Each store that the steps write, and the last value that it holds.
        self._last = {self._blobs[top].data_store: top for step in changed for top in step.tops}
        needed = given | {self._blobs[value].data_store for value in segment.outputs}
        self._always = needed & self._last.keys()
        self._all = [self._blobs[value] for value in (*segment.inputs, *segment.values)]
        self._dims: list[Shape] = []
        # The last pass's inputs, and the stores that still lack its values, with their sizes.
        self._inputs: Tensors = {}
        self._stale: dict[Store, int] = {}
        self._is_watching = False

    def forward(self) -> None:
        self._stale = {}
        if not (self._segment.opener and self._watch_weights() and self._run_at_once()):
            self._passes.run(self._segment.steps)

    def _run_at_once(self) -> bool:
        # NumPy copies here, since torch's threads would go on spinning on the session's cores.
        inputs = {v: torch.from_numpy(self._memory(v).copy()) for v in self._segment.inputs}
        shown = self._always | {store for store in self._last if store.was_seen or store.is_lent}
        for store in shown:
            store.was_seen = False
        found = self._segment.run(inputs, [self._last[store] for store in shown])
        if found is None:
            return False
        if [blob.dims for blob in self._all] != self._dims:
            self._passes.reshape_anew(self._segment.steps)
            self._dims = [blob.dims for blob in self._all]
        for store in shown:
            self._memory(self._last[store])[...] = found[self._last[store]].numpy()
            store.pull()
        stale = {store: store.capacity for store in self._last if store not in shown}
        for store in stale:
            store.touch()  # A pass over another range of layers may have left it stale.
            store.watchers.add(self._catch_up)
        self._stale, self._inputs = stale, inputs
        return True

    def _memory(self, value: Value) -> Array:
        return self._blobs[value].read_data().numpy()

    def _watch_weights(self) -> bool:
        """False while the script holds a view of them, since it could write unnoticed."""
        if not self._is_watching:
            weights = self._passes.weights
            stores = [b.data_store for step in self._segment.steps for b in weights.of_step[step]]
            if any(store.is_lent for store in stores):
                return False
            for step in self._segment.steps:
                self._passes.require_weights(step)
            for store in stores:
                store.watchers.add(self._let_go_of_weights)
            self._is_watching = True
        return True

    def _let_go_of_weights(self) -> None:
        self._catch_up()
        self._segment.reset()
        self._is_watching = False

    def _catch_up(self) -> None:
        stale, self._stale = self._stale, {}

        def write(step: Step, tops: list[Tensor]) -> None:
            for value, tensor in zip(step.tops, tops, strict=True):
                # The blob may have been reshaped since. If it has grown, it is zeros, as in Caffe.
                store = self._blobs[value].data_store
                if stale.get(store) == store.capacity and self._last[store] is value:
                    store.tensor[: tensor.numel()].view(tensor.shape).copy_(tensor)

        if stale:
            self._segment.one_by_one(self._inputs, write)


def lazy_segments(passes: "Passes", steps: Sequence[Step]) -> list[LazySegment]:
    """A backward pass needs all that the forward pass had, so such steps are never lazy."""
    graph, segments = passes.graph, []
    for runs_backward, group in groupby(steps, lambda step: step.runs_backward):
        run = list(group)
        if runs_backward:
            segments.append(Segment(graph, run, None))
        else:
            segments += find_segments(graph, run, OnnxSession)
    return [LazySegment(passes, segment) for segment in segments]
