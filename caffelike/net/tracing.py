"""A forward pass as torch.compile, torch.export and torch.fx see it: plain calls of modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from caffelike.errors import InputError
from caffelike.graph.model import Graph, Step
from caffelike.net.interpreter import Interpreter


class Traced(Interpreter):
    """Checks neither shapes nor labels. Gradients are the true ones where in-place layers would
    spoil Caffe's."""

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self.aliasing is None:
            return self.call_module(step, bottoms)
        tops = self.call_module(step, self.aliasing.read(step, bottoms))
        self.aliasing.write(step, tops)
        return tops

    def call_module(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step.is_replaced:
            return step.call_on_copies(bottoms)
        if step.layer.is_traceable:
            return step.call(bottoms)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            hint = "" if bottoms else "; give its tops as inputs, or load the net with shape="
            raise InputError(f"it runs Python on every pass, which cannot be exported{hint}")
        tops: list[Tensor] = torch.compiler.disable(step.run)(bottoms)
        return tops


class Symbolic(Traced):
    """For torch.fx, whose proxies have no shapes. So each of our own modules is a leaf."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Any], tracer: Any) -> None:
        super().__init__(graph, inputs)
        self._tracer: fx.Tracer = tracer

    def call_module(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step.is_replaced:
            return step.call_on_copies(bottoms)
        arguments = tuple(step.adapt(bottoms))
        if step.has_views:
            views = {blob.name: blob.seen_in(step.module) for blob in step.layer.declared}
            call = "call_function", torch.func.functional_call, (step.module, views, arguments)
        else:
            call = "call_module", self._tracer.path_of_module(step.module), arguments  # type: ignore[assignment]
        result: Any = self._tracer.create_proxy(*call, {})
        # A layer that is its own module gives a list even of one top.
        if len(step.tops) == 1 and not step.layer.is_own_module:
            return [result]
        return [result[index] for index in range(len(step.tops))]
