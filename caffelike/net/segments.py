"""Runs of layers that a faster runtime takes over, once a net has made a few forward passes."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from caffelike.errors import InputError
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.base import Impure
from caffelike.layers.combining import Split
from caffelike.net.interpreter import Interpreter, Observer

Tensors = dict[Value, Tensor]

# Rough seconds, which only decide the pass at which a session starts. A clock would make two runs
# differ in their rounding.
_SECONDS_PER_STEP, _SECONDS_PER_FLOP, _SECONDS_PER_WEIGHT = 1e-4, 2e-11, 4e-10
_SECONDS_TO_OPEN, _SECONDS_TO_OPEN_PER_WEIGHT = 0.05, 1e-9
# A session that is planned must earn all that it costs, out of this share of each pass.
_SAVED_SHARE, _PLANNED_SECONDS, _PLANNED_SECONDS_PER_WEIGHT = 0.15, 0.1, 1e-8
_TOLERANCE, _TAIL_TOLERANCE = 1e-4, 1e-2
# Scripts rank the small results of these types, and take their logarithms.
_WITH_TAILS = ("Sigmoid", "Softmax", "BNLL")


class Session(Protocol):
    outputs: list[Value]

    def __call__(self, inputs: Tensors) -> Tensors | None: ...


# Takes the graph, the steps, an example of their inputs, and the values to compute.
Opener = Callable[[Graph, Sequence[Step], Tensors, Collection[Value]], Session]


class Segment:
    """Consecutive steps. Without an `opener`, they are always left to the caller."""

    def __init__(self, graph: Graph, steps: Sequence[Step], opener: Opener | None) -> None:
        self.graph, self.steps, self.opener = graph, steps, opener
        self.values = [top for step in steps for top in step.tops]
        made, read = set(self.values), [value for step in steps for value in step.bottoms]
        self.inputs = [value for value in read if value not in made]
        self.outputs = made.difference(read)
        self._weights = sum(math.prod(b.shape) for step in steps for b in step.layer.declared)
        self._price = _SECONDS_TO_OPEN + self._weights * _SECONDS_TO_OPEN_PER_WEIGHT
        self._is_planned = False
        # Unless 0, torch has so many threads only in passes that the session does not make.
        self.torch_threads = 0
        self.reset()

    def plan(self, passes: float) -> None:
        """For so many passes of the declared size, open a session in the first or not at all."""
        saved = _SAVED_SHARE * self.seconds()
        price = _PLANNED_SECONDS + self._weights * _PLANNED_SECONDS_PER_WEIGHT
        self._is_planned = True
        if passes * saved < price + self.seconds():  # The first pass is made both ways.
            self.opener = None

    def reset(self) -> None:
        """A session has its own copy of the weights, so it must go when they change."""
        self._session: Session | None = None
        self._passes, self._spent = 0, 0.0

    def run(self, inputs: Tensors, wanted: Collection[Value]) -> Tensors | None:
        """At least the `wanted` values, or None if the caller must run the steps itself."""
        if not self.opener:
            return None
        # onnxruntime's ReLU and pooling drop a NaN that Caffe's keep.
        is_finite = all(np.isfinite(x.numpy()).all() for x in inputs.values())
        session, found = self._session, None
        if is_finite and session and set(wanted) <= set(session.outputs):
            found = session(inputs)
        threads = 1 if found else self.torch_threads
        if self.torch_threads and threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        if found or not is_finite:
            return found
        if self._is_planned and not session:
            found = self._open(self.opener, inputs, wanted)
            self.opener = self.opener if self._session else None
            return found
        declared = sum(math.prod(value.shape) for value in inputs)
        self._spent += self.seconds(sum(map(torch.numel, inputs.values())) / max(declared, 1))
        self._passes += 1
        if self._passes <= 2 or self._spent < self._price:
            return None
        self.reset()
        self._price *= 2  # A script that keeps changing its net soon stops paying for sessions.
        return self._open(self.opener, inputs, {*wanted, *(session.outputs if session else ())})

    def run_in(self, interpreter: Interpreter, blobs: Collection[str] = ()) -> Tensors:
        """As part of a pass. Return those of the `blobs` that its observer has not seen."""
        if self.opener:
            named = {value.name: value for value in self.values if value.name in blobs}.values()
            inputs = {value: interpreter.tensors[value] for value in self.inputs}
            if found := self.run(inputs, {*self.outputs, *named}):
                interpreter.tensors.update((value, found[value]) for value in self.outputs)
                return {value: found[value] for value in named}
        interpreter.run(self.steps)
        return {}

    def one_by_one(self, inputs: Tensors, observer: Observer) -> None:
        interpreter = Interpreter(self.graph, {}, observer)
        interpreter.tensors.update(inputs)
        with torch.no_grad():
            interpreter.run(self.steps)

    def seconds(self, growth: float = 1) -> float:
        flops = sum(
            step.layer.flops([b.shape for b in step.bottoms], [t.shape for t in step.tops])
            for step in self.steps
        )
        fixed = len(self.steps) * _SECONDS_PER_STEP + self._weights * _SECONDS_PER_WEIGHT
        return fixed + flops * growth * _SECONDS_PER_FLOP

    def _open(self, opener: Opener, inputs: Tensors, wanted: Collection[Value]) -> Tensors:
        """The session is kept only if it gives what the modules give."""
        expected: Tensors = {}

        def keep(step: Step, tops: list[Tensor]) -> None:
            expected.update(pair for pair in zip(step.tops, tops, strict=True) if pair[0] in wanted)

        self.one_by_one(inputs, keep)
        with suppress(InputError):
            session = opener(self.graph, self.steps, inputs, wanted)
            if (found := session(inputs)) and self._agree(found, expected):
                self._session = session
        return expected

    def _agree(self, found: Tensors, expected: Tensors) -> bool:
        """Value by value. A sum that nearly cancels is as uncertain as the blob's typical value."""
        tails = {top for step in self.steps if step.spec.type in _WITH_TAILS for top in step.tops}

        def is_close(value: Value) -> bool:
            ours, size = expected[value], expected[value].abs()
            limit = _TOLERANCE * (size + ours.square().mean().sqrt())
            if value in tails:
                limit = limit.minimum(_TAIL_TOLERANCE * size + torch.finfo(ours.dtype).tiny)
            theirs = found[value]
            return theirs.shape == ours.shape and bool(((theirs - ours).abs() <= limit).all())

        return all(map(is_close, expected))


def find_segments(graph: Graph, steps: Sequence[Step], opener: Opener) -> Iterator[Segment]:
    """They cover all of the `steps`."""
    for suits, group in groupby(steps, lambda step: _suits(step) and not graph.overwrites.buffers):
        run = list(group)
        pays = suits and any(step.layer.declared for step in run)
        yield Segment(graph, run, opener if pays else None)


def _suits(step: Step) -> bool:
    """Its tops depend smoothly on its bottoms and weights, and on nothing else."""
    layer = step.layer
    has_form = layer.onnx or isinstance(layer, Split)
    return bool(has_form and layer.suits_onnxruntime and step.bottoms) and not (
        isinstance(layer, Impure)
        or layer.chooses
        or layer.varying_axis is not None
        or (layer.has_modes and step.module.training)
        or layer.indices(*(value.shape for value in step.bottoms))
        or any(value.loss_weight for value in step.tops)
    )
