"""Consecutive layers as two functions of tensors, forward and backward.

On a GPU, each becomes a CUDA graph for the shapes that keep coming back. Every graph has a memory
pool of its own, so graphs may be replayed in any order.
"""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from caffelike.devices import profile
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.dropout import SeededDropout
from caffelike.net.capture.backend import Function, counting, preserved
from caffelike.net.capture.carried import CarriedState, recurrent_modules
from caffelike.net.capture.check import BFLOAT16_TOLERANCE, PASS_TOLERANCE, checked
from caffelike.net.capture.compiler import compiled
from caffelike.net.capture.cuda_graph import graphed
from caffelike.net.fusions import find_fusions
from caffelike.net.interpreter import Interpreter

# A CUDA graph keeps its memory to itself, so it is for nets that leave much to spare.
BYTES_PER_GRAPHED_VALUE = 32
# A run's first shape stays eager for so many passes, its second for twice as many, and so on.
_WARM_UP_PASSES = 2

Masks = dict[SeededDropout, Tensor]


def drops(step: Step) -> bool:
    return isinstance(step.module, SeededDropout) and step.module.training


def can_capture(step: Step) -> bool:
    """Dropout's masks are drawn before a replay, but no other layer's numbers are."""
    # `CarriedState` makes a recurrent layer capturable, but on the CPU an LSTM reads `cont`.
    if modules := recurrent_modules([step]):
        return not profile(modules[0].weight).free_read_back
    layer = step.layer
    draws = layer.draws and step.module.training and not drops(step)
    return layer.is_capturable and layer.varying_axis is None and not draws


def inputs_of(steps: Sequence[Step]) -> list[Value]:
    made = {top for step in steps for top in step.tops}
    return [value for step in steps for value in step.bottoms if value not in made]


def state_of(steps: Iterable[Step]) -> list[Tensor]:
    """The tensors, beside their bottoms, that these layers read or change."""
    found: list[Tensor] = []
    for step in steps:
        found += [*step.module.parameters(), *step.module.buffers(), *step.guard.extremes]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class RunResult:
    data: Sequence[Tensor]
    masks: Masks
    # From the gradients of the run's `ends` to those of its `diffs`, and then of its `weights`.
    backward: Function


class LayerRun:
    """A forward pass gives the `data` of some values, and a backward pass their `diffs`.

    Without `ends`, at which the backward pass starts, there is none. `memory` is the number of
    bytes that all graphs of the process may take, and 0 if this run is to stay eager.
    """

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        data: Sequence[Value],
        diffs: Sequence[Value],
        ends: Sequence[Value],
        *,
        memory: float,
        bfloat16: bool = False,
    ) -> None:
        self.graph, self.steps, self.bfloat16 = graph, steps, bfloat16
        self.inputs, self.data, self.diffs, self.ends = inputs_of(steps), data, diffs, ends
        learners = (weight for step in steps if step.runs_backward for weight in step.learners())
        self.weights = list(dict.fromkeys(learners)) if ends else []
        self.fusions = find_fusions(
            replace(graph, steps=list(steps)),
            with_winograd=not bfloat16,
            kept={*data, *diffs, *ends},
        )
        has_kernels = data and not all(step.layer.shares_memory for step in steps)
        self._memory = memory if has_kernels else 0
        self._passes: Counter[object] = Counter()
        self._graphs: dict[object, _Graphs | None] = {}

    def forward(
        self,
        inputs: Sequence[Tensor],
        arriving: Sequence[Tensor] = (),
        *,
        may_change: bool = False,
        compiles: bool = False,
    ) -> RunResult:
        """With `may_change`, the weights may be written to before the backward pass.

        If the gradients `arriving` at the ends are already known, one graph holds both passes.
        With `compiles`, that graph is made anew from compiled kernels.
        """
        # A graph keeps its precision, and a script's own passes differ in that from its solver's.
        precision = torch.backends.cuda.matmul.fp32_precision
        shapes = precision, *(tensor.shape for tensor in (*inputs, *arriving))
        if self._memory and shapes not in self._graphs:
            self._passes[shapes] += 1
            if self._passes[shapes] > _WARM_UP_PASSES * (1 + len(self._graphs)):
                self._graphs[shapes] = self._capture(inputs, bool(arriving), compiles=False)
        elif compiles and arriving and self._graphs.pop(shapes, None):
            self._graphs[shapes] = self._capture(inputs, True, compiles=True)
        if graphs := self._graphs.get(shapes):
            return graphs.replay(inputs, arriving)
        eager = _EagerPass(self, {}, may_change=may_change)
        return RunResult(eager.forward(*inputs), eager.masks, eager.backward)

    def _capture(
        self, inputs: Sequence[Tensor], as_one: bool, *, compiles: bool
    ) -> "_Graphs | None":
        for step in self.steps:
            step.guard.is_captured = True
        with suppress(torch.OutOfMemoryError):  # The eager pass needs no copies, and may yet fit.
            graphs = _Graphs(self, inputs)
            if graphs.size + sum(other.size for other in _all_graphs) > self._memory:
                return None
            if graphs.capture(as_one, compiles=compiles):
                _all_graphs.add(graphs)
                return graphs
            del graphs
            gc.collect()  # A cycle may hold the forward graph, whose pool the eager pass needs.
        return None


class _EagerPass(Interpreter):
    """It draws the Dropout masks that it is not given."""

    def __init__(self, run: LayerRun, masks: Masks, *, may_change: bool) -> None:
        super().__init__(run.graph, {}, fusions=run.fusions, bfloat16=run.bfloat16)
        self._run, self.masks, self._may_change = run, masks, may_change
        self._written: dict[Value, Tensor] = {}
        self._wanted, self._diffs = {*run.data, *run.ends}, set(run.diffs)
        self._read: dict[Value, Tensor] = {}
        # Taken at once, since a view gets another node in autograd when a replay writes to it.
        self._edges: dict[Value, GradientEdge] = {}
        self._end_edges: list[GradientEdge | None] = []
        self.values = 0

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        self.tensors.update(zip(self._run.inputs, map(Tensor.detach, inputs), strict=True))
        # Autograd does not ask whether a tensor that was saved through hooks has changed.
        unchecked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with unchecked if self._may_change else nullcontext():
            self.run(self._run.steps)
        ends = (self._written[value] for value in self._run.ends)
        self._end_edges = [get_gradient_edge(end) if end.requires_grad else None for end in ends]
        return [self._written[value].detach() for value in self._run.data]

    def visit(self, step: Step) -> None:
        with torch.set_grad_enabled(step.runs_backward and bool(self._run.ends)):
            bottoms = self.read(step)
            if isinstance(module := step.module, SeededDropout) and module.training:
                module.next_mask = self.mask_for(module, bottoms[0])
            tops = self.run_step(step, bottoms)
        for value, tensor in zip(step.tops, tops, strict=True):
            self.tensors[value] = tensor
            self.values += tensor.numel()
            if value in self._wanted:
                self._written[value] = tensor

    def mask_for(self, module: SeededDropout, bottom: Tensor) -> Tensor:
        if module not in self.masks:
            self.masks[module] = module.draw(bottom.shape, bottom.device)
        return self.masks[module]

    def read(self, step: Step) -> list[Tensor]:
        bottoms = []
        for value, wanted in zip(step.bottoms, step.propagates, strict=True):
            tensor = self.tensors.pop(value)
            if value in self._diffs:
                if not tensor.requires_grad:
                    tensor = tensor.detach().requires_grad_()
                tensor = self._read[value] = tensor.view_as(tensor)  # Split's tops are one tensor.
                self._edges[value] = get_gradient_edge(tensor)
            bottoms.append(tensor if wanted or not tensor.requires_grad else tensor.detach())
        return bottoms

    def backward(self, *arriving: Tensor, keeps_graph: bool = False) -> list[Tensor]:
        pairs = [pair for pair in zip(self._end_edges, arriving, strict=True) if pair[0]]
        bottoms, weights = [self._read[value] for value in self._run.diffs], self._run.weights
        found: Sequence[Tensor | None] = [None] * len(sources := [*bottoms, *weights])
        if pairs and sources:
            tops, gradients = zip(*pairs, strict=True)
            edges: list[Any] = [*(self._edges[value] for value in self._run.diffs), *weights]
            found = torch.autograd.grad(tops, edges, gradients, keeps_graph, allow_unused=True)
        return list(laid_out_like(sources, found))


class _Rehearsal(_EagerPass):
    """It finds the masks' shapes without a draw. Its masks drop every other value."""

    def mask_for(self, module: SeededDropout, bottom: Tensor) -> Tensor:
        self.masks[module] = counting(bottom) % 2 == 0
        return self.masks[module]


class _Graphs:
    """A run's forward and backward graph for one shape of its inputs."""

    def __init__(self, run: LayerRun, inputs: Sequence[Tensor]) -> None:
        self._run, self._last = run, list[_EagerPass]()
        rehearsal = _Rehearsal(run, {}, may_change=True)
        self._carried = CarriedState(run.steps)
        # Guards and fusions make some tensors on first use.
        with preserved(state_of(run.steps)), self._carried.in_buffers():
            rehearsal.forward(*inputs)
        self._masks = rehearsal.masks
        self._feeds = [tensor.detach().clone() for tensor in (*inputs, *self._masks.values())]
        ends = (rehearsal._written[value] for value in run.ends)
        self._arriving = [counting(end).cos().to(end.dtype) for end in ends]
        self.size = BYTES_PER_GRAPHED_VALUE * (
            rehearsal.values + sum(map(torch.numel, run.weights))
        )

    def capture(self, as_one: bool, *, compiles: bool) -> bool:
        function: Function = partial(self._both, self._eager_forward, self._eager_backward)
        tolerance = BFLOAT16_TOLERANCE if self._run.bfloat16 else PASS_TOLERANCE
        try:
            tensors = [*self._feeds, *self._arriving]
            state = [*state_of(self._run.steps), *self._carried.buffers]
            if compiles:
                function = checked(compiled, tolerance, compiles=True)(function, tensors, state)
            backend = checked(graphed if as_one else self._graph_both, tolerance)
            self._replay = backend(function, tensors, state)
            return self._replay is not function
        finally:
            self._last.clear()  # The pool keeps what the backward graph reads.

    def _eager_forward(self, *feeds: Tensor) -> list[Tensor]:
        # While an older pass lives, autograd ties the weights' gradients to that pass's stream.
        self._last.clear()
        count = len(self._run.inputs)
        masks = dict(zip(self._masks, feeds[count:], strict=True))
        self._last.append(_EagerPass(self._run, masks, may_change=True))
        with self._carried.in_buffers():
            return self._last[0].forward(*feeds[:count])

    def _eager_backward(self, *arriving: Tensor) -> list[Tensor]:
        return self._last[0].backward(*arriving, keeps_graph=True) if arriving else []

    def _both(self, forward: Function, backward: Function, *tensors: Tensor) -> list[Tensor]:
        count = len(self._feeds)
        return [*forward(*tensors[:count]), *backward(*tensors[count:])]

    def _graph_both(self, eager: Function, _: object, state: Sequence[Tensor]) -> Function:
        forward, backward = self._eager_forward, self._eager_backward
        self._forward: Function = graphed(forward, self._feeds, state)
        self._backward: Function = backward
        if self._forward is forward:
            return eager
        if self._arriving:
            with preserved(state):
                self._forward(*self._feeds)  # Capturing has computed nothing for backward to read.
            self._backward = graphed(backward, self._arriving, state)
            if self._backward is backward:
                return eager
        return partial(self._both, self._forward, self._backward)

    def replay(self, inputs: Sequence[Tensor], arriving: Sequence[Tensor]) -> RunResult:
        masks = {
            module: module.draw(mask.shape, mask.device) for module, mask in self._masks.items()
        }
        replay, count = self._replay if arriving else self._forward, len(self._run.data)
        with self._carried.going_on():
            found = copies(replay(*map(Tensor.detach, inputs), *masks.values(), *arriving))
        if arriving:
            return RunResult(found[:count], masks, lambda *_: found[count:])
        return RunResult(found, masks, lambda *arriving: copies(self._backward(*arriving)))


_all_graphs: WeakSet[_Graphs] = WeakSet()


def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """In one call into torch, and on a GPU in few kernels."""
    with torch.no_grad():
        return torch._foreach_mul(list(tensors), 1) if tensors else []


def laid_out_like(
    tensors: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> Iterator[Tensor]:
    """Each gradient with its tensor's strides, and in memory of its own."""
    taken = set()
    for tensor, gradient in zip(tensors, gradients, strict=True):
        if gradient is None:
            yield torch.zeros_like(tensor)
        elif gradient.stride() != tensor.stride() or gradient.untyped_storage().data_ptr() in taken:
            yield torch.empty_like(tensor).copy_(gradient)
        else:
            taken.add(gradient.untyped_storage().data_ptr())
            yield gradient
