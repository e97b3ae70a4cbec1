"""The train net's pass and the update as recordings.

All that changes from one iteration to the next enters them as a tensor: the batch, Dropout's
masks and the rate.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from caffelike.formats.schema import SolverParameter
from caffelike.graph.model import Graph, Step
from caffelike.layers.activations import Dropout
from caffelike.layers.indices import IndexGuard
from caffelike.layers.sources import Source
from caffelike.net.module import Net, Outputs
from caffelike.net.shortcuts import Shortcut
from caffelike.solvers.replay import Function, Recorder, preserved
from caffelike.solvers.update import Updater


def obstacles(graph: Graph, solver: SolverParameter) -> Iterator[str]:
    """What keeps a run from being recorded."""
    drops = False
    for step in graph.steps:
        drops |= _drops(step)
        if not step.layer.is_recordable:
            yield f"layer {step.name!r} ({step.spec.type}) needs Python on every pass"
        elif drops and step.spec.type == "DummyData":
            yield f"layer {step.name!r} draws its data after a Dropout has drawn"
    if not any(isinstance(step.layer, Source) for step in graph.steps):
        yield "the net has no data layer"
    if solver.momentum_policy != "fixed" or solver.snapshot_diff:
        yield "the solver has a momentum_policy or snapshot_diff"


def _drops(step: Step) -> bool:
    return isinstance(step.layer, Dropout) and step.layer.in_train_phase


class RecordedPass:
    """Forward and backward. A batch of another shape takes the ordinary way."""

    def __init__(self, net: Net, shortcuts: Mapping[Step, Shortcut], recorder: Recorder) -> None:
        self._net, self._shortcuts, self._recorder = net, shortcuts, recorder
        steps = net.graph.steps
        self._sources = [step for step in steps if isinstance(step.layer, Source)]
        self._tops = [top for step in self._sources for top in step.tops]
        self._dropouts = [
            (step.layer, step.tops[0].shape)
            for step in filter(_drops, steps)
            if isinstance(step.layer, Dropout)
        ]
        self._learners = [weight for weight in net.parameters() if weight.requires_grad]
        self._function: Function | None = None

    def __call__(self, *, accumulates: bool) -> Outputs:
        feeds = [top for step in self._sources for top in self._net.run_step(step, [], {}, None)]
        if any(feed.shape != top.shape for feed, top in zip(feeds, self._tops, strict=True)):
            return self._net.learn(self._named(feeds), self._shortcuts)
        place = self._net.placement.device
        feeds += [
            layer.randomness.keep_mask(shape, place, layer.kept) for layer, shape in self._dropouts
        ]
        if self._function is None:
            self._function = self._record([feed.clone() for feed in feeds])
        loss, *results = self._function(*feeds)
        outputs = Outputs(zip(self._net.output_names, results, strict=False))
        outputs.loss = loss.clone() if accumulates else loss
        for weight, gradient in zip(self._learners, results[len(outputs) :], strict=True):
            if weight.grad is None:
                weight.grad = gradient.clone() if accumulates else gradient
            else:
                weight.grad += gradient
        return outputs

    def _named(self, feeds: Sequence[Tensor]) -> dict[str, Tensor]:
        return {top.name: feed for top, feed in zip(self._tops, feeds, strict=False)}

    def _pass(self, *feeds: Tensor) -> list[Tensor]:
        """The loss, the outputs and the gradients."""
        for (layer, _), mask in zip(self._dropouts, feeds[len(self._tops) :], strict=True):
            layer.next_mask = mask
        with torch.enable_grad():
            outputs = self._net.run(self._named(feeds), shortcuts=self._shortcuts)
        found: Sequence[Tensor | None] = [None] * len(self._learners)
        if outputs.loss.requires_grad:
            found = torch.autograd.grad(outputs.loss, self._learners, allow_unused=True)
        # The update needs each gradient laid out as its weight is, and for itself alone.
        gradients = [
            torch.zeros_like(weight)
            if gradient is None
            else torch.empty_like(weight).copy_(gradient)
            for weight, gradient in zip(self._learners, found, strict=True)
        ]
        return [tensor.detach() for tensor in (outputs.loss, *outputs.values(), *gradients)]

    def _record(self, feeds: list[Tensor]) -> Function:
        weights = list(self._net.parameters())
        with preserved(weights):
            self._pass(*feeds)  # Layers make some of their tensors on first use.
        guards = [module for module in self._net.modules() if isinstance(module, IndexGuard)]
        for guard in guards:
            guard.is_recorded = True
        return self._recorder(self._pass, feeds, [*weights, *(guard.strays for guard in guards)])


class RecordedUpdate:
    def __init__(self, updater: Updater, recorder: Recorder) -> None:
        self._updater, self._recorder = updater, recorder
        self._rate = updater.weights[0].new_zeros(())
        self._learners = [weight for weight in updater.weights if weight.requires_grad]
        self._function: Function | None = None

    def __call__(self, rate: float, number: int) -> Tensor | None:
        updater = self._updater
        self._rate.fill_(updater.corrected(rate, number))
        arguments = [self._rate, *updater.take_gradients(self._learners).values()]
        if self._function is None:
            self._function = self._recorder(
                self._update, arguments, updater.weights + updater.history
            )
        [norm] = self._function(*arguments)
        return norm if updater.solver.clip_gradients >= 0 else None

    def _update(self, rate: Tensor, *gradients: Tensor) -> list[Tensor]:
        given = dict(zip(self._learners, gradients, strict=True))
        every = {w: given[w] if w in given else torch.zeros_like(w) for w in self._updater.weights}
        norm = self._updater.apply(every, rate, 0)
        return [rate.clone() if norm is None else norm]
