"""A net's pass as a function of tensors, which a back end captures.

All that changes from one pass to the next enters it as a tensor: the batch and Dropout's masks.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from caffelike.layers.dropout import SeededDropout
from caffelike.layers.sources import Source
from caffelike.net.capture.backend import Backend, Function, preserved
from caffelike.net.capture.purity import drops
from caffelike.net.interpreter import Outputs
from caffelike.net.module import Net, has_hooks


class CapturedPass:
    """Forward, and if it `learns`, backward. The outputs last until the next call."""

    def __init__(self, net: Net, backend: Backend, *, learns: bool, bfloat16: bool) -> None:
        self._net, self._backend, self._bfloat16 = net, backend, bfloat16
        self._learns, self._names = learns, net.output_names
        steps = net.graph.steps
        self._sources = [step for step in steps if isinstance(step.layer, Source)]
        self._tops = [top for step in self._sources for top in step.tops]
        self._shapes = [top.shape for top in self._tops]
        self._dropouts = [
            (step.module, step.tops[0].shape)
            for step in filter(drops, steps)
            if isinstance(step.module, SeededDropout)
        ]
        self._weights = [weight for weight in net.parameters() if learns and weight.requires_grad]
        self._submodules = [part for step in steps for part in [*step.module.modules()][1:]]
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
        feeds = []
        for step in self._sources:
            feeds += self._net.run_source(step)
        if [feed.shape for feed in feeds] != self._shapes:
            eager = self._net.learn if self._learns else self._net.run
            return eager(self._named(feeds), bfloat16=self._bfloat16), None
        for layer, shape in self._dropouts:
            feeds.append(layer.draw(shape, feeds[0].device))
        if self._function is None:
            self._function = self._capture([feed.clone() for feed in feeds])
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
        found: Sequence[Tensor | None] = [None] * len(self._weights)
        if outputs.loss.requires_grad:
            found = torch.autograd.grad(outputs.loss, self._weights, allow_unused=True)
        rest = self._finish(list(_fit_for_update(self._weights, found)))
        return [tensor.detach() for tensor in (outputs.loss, *outputs.values(), *rest)]

    def _finish(self, gradients: list[Tensor]) -> list[Tensor]:
        return gradients

    def _state(self) -> list[Tensor]:
        modules = [s.module for s in self._net.graph.steps if not isinstance(s.layer, Source)]
        buffers = dict.fromkeys(buffer for module in modules for buffer in module.buffers())
        return [*self._net.parameters(), *buffers]

    def _capture(self, feeds: list[Tensor]) -> Function:
        guards = [step.guard for step in self._net.graph.steps]
        for guard in guards:
            guard.is_captured = True
        with preserved(state := self._state()):
            self._compute(*feeds)  # Guards and fusions make some tensors on first use.
        extremes = [tensor for guard in guards for tensor in guard.extremes]
        return self._backend(self._compute, feeds, state + extremes)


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
