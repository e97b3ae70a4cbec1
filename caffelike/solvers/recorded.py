"""A net's pass, or a whole iteration, as a recording.

All that changes from one iteration to the next enters them as a tensor: the batch, Dropout's
masks and the rate.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.layers.dropout import SeededDropout
from caffelike.layers.sources import Source
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net
from caffelike.solvers.replay import Function, Recorder, preserved
from caffelike.solvers.update import Updater


def obstacles(graph: Graph) -> Iterator[str]:
    """What keeps a net's pass from being recorded."""
    drops = False
    for step in graph.steps:
        drops |= _drops(step)
        if not step.layer.is_recordable:
            yield f"layer {step.name!r} ({step.spec.type}) needs Python on every pass"
        elif drops and step.spec.type == "DummyData":
            yield f"layer {step.name!r} draws its data after a Dropout has drawn"
    if not any(isinstance(step.layer, Source) for step in graph.steps):
        yield "the net has no data layer"


def _drops(step: Step) -> bool:
    return isinstance(step.module, SeededDropout) and step.module.training


class _Recording:
    """Its outputs last until the next call. A batch of another shape takes the ordinary way."""

    def __init__(self, net: Net, bfloat16: bool, recorder: Recorder, *, learns: bool) -> None:
        self._net, self._bfloat16, self._recorder = net, bfloat16, recorder
        self._learns, self._names = learns, net.output_names
        steps = net.graph.steps
        self._sources = [step for step in steps if isinstance(step.layer, Source)]
        self._tops = [top for step in self._sources for top in step.tops]
        self._shapes = [top.shape for top in self._tops]
        self._dropouts = [
            (step.module, step.tops[0].shape)
            for step in filter(_drops, steps)
            if isinstance(step.module, SeededDropout)
        ]
        self._learners = [weight for weight in net.parameters() if learns and weight.requires_grad]
        self._function: Function | None = None

    def _run(self) -> tuple[Outputs, list[Tensor] | None]:
        """The outputs, and the rest of the recording's results. None after an ordinary pass."""
        feeds = [top for step in self._sources for top in self._net.run_source(step)]
        if [feed.shape for feed in feeds] != self._shapes:
            ordinary = self._net.learn if self._learns else self._net.run
            return ordinary(self._named(feeds), bfloat16=self._bfloat16), None
        for layer, shape in self._dropouts:
            feeds.append(layer.draw(shape, feeds[0].device))
        if self._function is None:
            self._function = self._record([feed.clone() for feed in feeds])
        loss, *results = self._function(*feeds)
        outputs = Outputs(zip(self._names, results, strict=False))
        outputs.loss = loss
        return outputs, results[len(outputs) :]

    def _named(self, feeds: Sequence[Tensor]) -> dict[str, Tensor]:
        return {top.name: feed for top, feed in zip(self._tops, feeds, strict=False)}

    def _compute(self, *feeds: Tensor) -> list[Tensor]:
        """The loss, the outputs, and what `_finish` makes of the gradients."""
        for (layer, _), mask in zip(self._dropouts, feeds[len(self._tops) :], strict=True):
            layer.next_mask = mask
        with torch.set_grad_enabled(self._learns):
            outputs = self._net.run(self._named(feeds), bfloat16=self._bfloat16)
        found: Sequence[Tensor | None] = [None] * len(self._learners)
        if outputs.loss.requires_grad:
            found = torch.autograd.grad(outputs.loss, self._learners, allow_unused=True)
        rest = self._finish(list(_fit_for_update(self._learners, found)))
        return [tensor.detach() for tensor in (outputs.loss, *outputs.values(), *rest)]

    def _finish(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def _state(self) -> list[Tensor]:
        return list(self._net.parameters())

    def _record(self, feeds: list[Tensor]) -> Function:
        guards = [step.guard for step in self._net.graph.steps]
        for guard in guards:
            guard.is_captured = True
        with preserved(state := self._state()):
            self._compute(*feeds)  # Layers make some of their tensors on first use.
        extremes = [tensor for guard in guards for tensor in guard.extremes]
        return self._recorder(self._compute, feeds, state + extremes)


class RecordedPass(_Recording):
    """Forward, and if it `learns`, backward into the parameters' `grad`."""

    def __call__(self, *, accumulates: bool) -> Outputs:
        outputs, gradients = self._run()
        if accumulates:
            outputs.loss = outputs.loss.clone()
        for weight, gradient in zip(self._learners, gradients or (), strict=False):
            if not accumulates:
                weight.grad = gradient
            elif weight.grad is None:
                weight.grad = gradient.clone()
            else:
                weight.grad += gradient
        return outputs


class RecordedStep(_Recording):
    """Forward, backward and the update, as one."""

    def __init__(self, net: Net, bfloat16: bool, recorder: Recorder, updater: Updater) -> None:
        super().__init__(net, bfloat16, recorder, learns=True)
        self._updater = updater
        self._rate, self._rate_value = net.placement.new_zeros(()), 0.0

    @staticmethod
    def suits(solver: SolverParameter) -> bool:
        fixed_momentum = solver.momentum_policy == "fixed"
        return solver.iter_size == 1 and fixed_momentum and not solver.snapshot_diff

    def __call__(self, rate: float, number: int) -> tuple[Outputs, Tensor | None]:
        """The outputs, and what `Updater.update` returns."""
        if (value := self._updater.corrected(rate, number)) != self._rate_value:
            self._rate.fill_(value)
            self._rate_value = value
        outputs, norms = self._run()
        if norms is None:
            return outputs, self._updater.update(rate, number)
        return outputs, norms[0] if norms else None

    def _finish(self, gradients: list[Tensor]) -> list[Tensor]:
        given: dict[Tensor, Tensor] = dict(zip(self._learners, gradients, strict=True))
        every = [given[w] if w in given else torch.zeros_like(w) for w in self._updater.weights]
        norm = self._updater.apply(every, self._rate, 0)
        return [] if norm is None else [norm]

    def _state(self) -> list[Tensor]:
        return [*super()._state(), *self._updater.history, self._rate]


def _fit_for_update(
    weights: Sequence[Tensor], gradients: Sequence[Tensor | None]
) -> Iterator[Tensor]:
    """Each laid out as its weight is, and in memory of its own."""
    taken = set()
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is None:
            yield torch.zeros_like(weight)
        elif gradient.stride() != weight.stride() or gradient.untyped_storage().data_ptr() in taken:
            yield torch.empty_like(weight).copy_(gradient)
        else:
            taken.add(gradient.untyped_storage().data_ptr())
            yield gradient
