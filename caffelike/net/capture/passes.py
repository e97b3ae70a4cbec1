"""A net's pass as a function of tensors, which a back end captures.

All that changes from one pass to the next enters it as a tensor: the batch and Dropout's masks.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from caffelike.graph.model import Step
from caffelike.layers.dropout import SeededDropout
from caffelike.layers.sources import DummyData, Source
from caffelike.net.capture.backend import Backend, Function, preserved
from caffelike.net.capture.carried import CarriedState
from caffelike.net.capture.runs import (
    LayerRun,
    RunResult,
    can_capture,
    drops,
    inputs_of,
    laid_out_like,
    state_of,
)
from caffelike.net.interpreter import Interpreter, Outputs, weighted_loss
from caffelike.net.module import Net, has_hooks


def why_not_whole(net: Net) -> Iterator[str]:
    """What keeps a net's pass from being captured in one piece."""
    if net.is_customised:
        yield "the net has hooks or replaced modules"
    if not any(map(_is_source, net.graph.steps)):
        yield "the net has no data layer"
    has_dropped = False
    for step in net.graph.steps:
        has_dropped |= drops(step)
        if has_dropped and isinstance(step.layer, DummyData):
            yield f"layer {step.name!r} draws its data after a Dropout has drawn"
        elif not (_is_source(step) or can_capture(step)):
            yield f"layer {step.name!r} ({step.spec.type}) needs Python on every pass"


def _is_source(step: Step) -> bool:
    """A Python layer is one too, if it has no bottoms and nothing to learn."""
    layer = step.layer
    is_users = not (layer.is_capturable or step.bottoms or layer.declared or step.runs_backward)
    return is_users or isinstance(layer, Source)


class CapturedPass:
    """Forward, and if it `learns`, backward. The outputs last until the next call.

    The `backend` captures the whole pass for the declared shapes. Without one, and for other
    shapes, the pass goes in runs of layers, whose CUDA graphs may take so many bytes of `memory`.
    """

    def __init__(
        self, net: Net, backend: Backend | None, *, learns: bool, bfloat16: bool, memory: float
    ) -> None:
        self._net, self._backend, self._bfloat16 = net, backend, bfloat16
        self._learns, self._names = learns, net.output_names
        self._parts = list(self._split(memory)) if memory and not net.graph.overwrites else []
        steps = net.graph.steps
        self._sources = [step for step in steps if _is_source(step)]
        self._tops = [top for step in self._sources for top in step.tops]
        self._shapes = [top.shape for top in self._tops]
        self._dropouts = [
            (step.module, step.tops[0].shape)
            for step in filter(drops, steps)
            if isinstance(step.module, SeededDropout)
        ]
        self._weights = [weight for weight in net.parameters() if learns and weight.requires_grad]
        self._submodules = [part for step in steps for part in [*step.module.modules()][1:]]
        self._carried = CarriedState(steps)
        self._function: Function | None = None

    @property
    def is_valid(self) -> bool:
        """False while the net has a hook or a replaced module, which a replay would pass by."""
        return not (
            self._net.is_customised
            or any(map(has_hooks, self._submodules))
            or any(w._backward_hooks or w._post_accumulate_grad_hooks for w in self._weights)
        )

    def run(self, *, accumulates: bool) -> Outputs:
        """The gradients go to the parameters' `grad`."""
        outputs, gradients = self._run()
        if accumulates:
            outputs.loss = outputs.loss.clone()
        for weight, gradient in zip(self._weights, gradients or (), strict=False):
            if not accumulates:
                weight.grad = gradient
            elif weight.grad is None:
                weight.grad = gradient.clone()
            else:
                weight.grad += gradient
        return outputs

    def _run(self) -> tuple[Outputs, list[Tensor] | None]:
        """The outputs, and the function's other results. A batch of another shape has none."""
        if self._backend is None:
            return self._in_parts({}), None
        feeds = []
        for step in self._sources:
            feeds += self._net.run_source(step)
        if [feed.shape for feed in feeds] != self._shapes:
            return self._in_parts(self._named(feeds)), None
        for layer, shape in self._dropouts:
            feeds.append(layer.draw(shape, feeds[0].device))
        if self._function is None:
            self._function = self._capture(self._backend, [feed.clone() for feed in feeds])
        # Even an empty context would slow a tiny net's tape down.
        if self._carried.buffers:
            with self._carried.going_on():
                loss, *results = self._function(*feeds)
        else:
            loss, *results = self._function(*feeds)
        outputs = Outputs(zip(self._names, results, strict=False))
        outputs.loss = loss
        return outputs, results[len(outputs) :]

    def _split(self, memory: float) -> Iterator[LayerRun | list[Step]]:
        """The runs of layers that can be captured, and the layers between them."""
        graph = self._net.graph
        learning = {
            top
            for step in graph.steps
            if self._learns and step.runs_backward and not _is_source(step)
            for top in step.tops
        }
        for suits, group in groupby(graph.steps, lambda s: bool(s.bottoms) and can_capture(s)):
            steps = list(group)
            if not suits:
                yield steps
                continue
            read = {value for step in steps for value in step.bottoms}
            data = [top for s in steps for top in s.tops if top not in read or top.loss_weight]
            ends = [value for value in data if value in learning]
            readers = [step for step in steps if step.runs_backward and ends]
            wanted = learning.intersection(value for step in readers for value in step.bottoms)
            diffs = [value for value in inputs_of(steps) if value in wanted]
            yield LayerRun(graph, steps, data, diffs, ends, memory=memory, bfloat16=self._bfloat16)

    def _in_parts(self, inputs: Mapping[str, Tensor]) -> Outputs:
        net = self._net
        if not self._parts:
            return (net.learn if self._learns else net.run)(inputs, bfloat16=self._bfloat16)
        interpreter = Interpreter(net.graph, inputs, bfloat16=self._bfloat16)
        for part in self._parts:
            if isinstance(part, LayerRun):
                _take(part, interpreter)
            else:
                interpreter.fusions = {s: net.fusions[s] for s in part if s in net.fusions}
                interpreter.run(part)
        outputs = interpreter.outputs(net.placement)
        if self._learns and outputs.loss.requires_grad:
            outputs.loss.backward()
        # While autograd's graph lives, it ties the weights to this stream, and breaks a capture.
        outputs.update({name: tensor.detach() for name, tensor in outputs.items()})
        outputs.loss = outputs.loss.detach()
        return outputs

    def _named(self, feeds: Sequence[Tensor]) -> dict[str, Tensor]:
        return {top.name: feed for top, feed in zip(self._tops, feeds, strict=False)}

    def _compute(self, *feeds: Tensor) -> list[Tensor]:
        """The loss, the outputs, and what `_finish` makes of the gradients."""
        for (layer, _), mask in zip(self._dropouts, feeds[len(self._tops) :], strict=True):
            layer.next_mask = mask
        with torch.set_grad_enabled(self._learns), self._carried.in_buffers():
            outputs = self._net.run(self._named(feeds), bfloat16=self._bfloat16)
        found: Sequence[Tensor | None] = [None] * len(self._weights)
        if outputs.loss.requires_grad:
            found = torch.autograd.grad(outputs.loss, self._weights, allow_unused=True)
        rest = self._finish(list(laid_out_like(self._weights, found)))
        return [tensor.detach() for tensor in (outputs.loss, *outputs.values(), *rest)]

    def _finish(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def _state(self) -> list[Tensor]:
        steps = [step for step in self._net.graph.steps if not _is_source(step)]
        return [*state_of(steps), *self._carried.buffers]

    def _capture(self, backend: Backend, feeds: list[Tensor]) -> Function:
        for step in self._net.graph.steps:
            step.guard.is_captured = True
        with preserved(self._state()):
            self._compute(*feeds)  # Guards and fusions make some tensors on first use.
        return backend(self._compute, feeds, self._state())


def _take(run: LayerRun, interpreter: Interpreter) -> None:
    inputs = {value: interpreter.tensors.pop(value) for value in run.inputs}
    # Within `apply`, autograd would already have tied the weights to this stream, and so would
    # break a capture on another.
    result = run.forward(list(inputs.values()))
    sources = [*(inputs[value] for value in run.diffs), *run.weights]
    tops = _ThroughRun.apply(run, result, *sources)  # type: ignore[no-untyped-call]
    for value, tensor in zip(run.data, tops, strict=True):
        interpreter.tensors[value] = tensor
        if value.loss_weight:
            interpreter.add_loss(weighted_loss(value, tensor))


class _ThroughRun(torch.autograd.Function):
    """Joins a run's forward and backward pass to autograd's graph of the layers around it."""

    @staticmethod
    def forward(ctx: Any, run: LayerRun, result: RunResult, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.take_backward, ctx.is_end = result.backward, [value in run.ends for value in run.data]
        tops = tuple(map(Tensor.detach, result.data))
        ctx.mark_non_differentiable(
            *(top for top, is_end in zip(tops, ctx.is_end, strict=True) if not is_end)
        )
        return tops

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.take_backward(*compress(gradients, ctx.is_end))
