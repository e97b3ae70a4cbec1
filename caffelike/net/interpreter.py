"""The one loop that runs a net's steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from caffelike import glog
from caffelike.errors import InputError, require
from caffelike.graph.aliasing import Aliasing
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.base import Impure
from caffelike.layers.sources import DummyData
from caffelike.net.fusions import Fusion, in_bfloat16
from caffelike.nn.recurrent import Recurrent

# Sees each step's tops, and may put others in their place in the list.
Observer = Callable[[Step, list[Tensor]], None]


class Outputs(dict[str, Tensor]):
    """A net's outputs by name, in Caffe's order. `loss` is the weighted sum of all losses."""

    loss: Tensor
    has_loss = True


def _flatten(outputs: Outputs) -> tuple[list[Tensor], list[str]]:
    """So that an exported program keeps the loss, but only if the net has one."""
    return [*outputs.values(), *([outputs.loss] if outputs.has_loss else [])], list(outputs)


def _unflatten(tensors: Iterable[Tensor], names: list[str]) -> Outputs:
    given = list(tensors)
    outputs = Outputs(zip(names, given, strict=False))
    outputs.has_loss = len(given) > len(names)
    outputs.loss = given[-1] if outputs.has_loss else torch.zeros(())
    return outputs


def _flatten_with_keys(outputs: Outputs) -> tuple[list[tuple[Any, Tensor]], list[str]]:
    tensors, names = _flatten(outputs)
    keys = [*map(pytree.MappingKey, names), pytree.GetAttrKey("loss")]
    return list(zip(keys, tensors, strict=False)), names


# Only torch.export needs this, so training does not depend on the private module.
with suppress(ImportError, AttributeError, TypeError):
    from torch.utils import _pytree as pytree

    pytree.register_pytree_node(
        Outputs,
        _flatten,
        _unflatten,
        serialized_type_name="caffelike.Outputs",
        flatten_with_keys_fn=_flatten_with_keys,
    )


class Interpreter:
    """One forward pass. `inputs` take the place of the tops of layers without bottoms."""

    def __init__(
        self,
        graph: Graph,
        inputs: Mapping[str, Tensor],
        observer: Observer | None = None,
        fusions: Mapping[Step, Fusion] | None = None,
        bfloat16: bool = False,
    ) -> None:
        self.graph, self.inputs, self.observer = graph, inputs, observer
        self.fusions, self.bfloat16 = fusions or {}, bfloat16
        self.aliasing = Aliasing(graph.overwrites) if graph.overwrites else None
        self.tensors: dict[Value, Tensor] = {}
        self.loss: Tensor | None = None

    def run(self, steps: Sequence[Step]) -> None:
        """All of the graph's steps, or the next range of them."""
        for step in steps:
            self.visit(step)

    def visit(self, step: Step) -> None:
        tops = self.run_step(step, self.read(step))
        if self.observer is not None:
            self.observer(step, tops)
        for value, tensor in zip(step.tops, tops, strict=True):
            self.tensors[value] = tensor
            if value.loss_weight:
                self.add_loss(weighted_loss(value, tensor))

    def add_loss(self, term: Tensor) -> None:
        self.loss = term if self.loss is None else self.loss + term

    def read(self, step: Step) -> list[Tensor]:
        """After splitting, a value has one reader at most, so it can be let go here."""
        return [self.tensors.pop(value) for value in step.bottoms]

    def run_step(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if step.tops and not bottoms:
            if all(top.name in self.inputs for top in step.tops):
                return [self.inputs[top.name] for top in step.tops]
            tops = zip(step.tops, self._compute(step, []), strict=True)
            return [self.inputs.get(top.name, tensor) for top, tensor in tops]
        if step.detached:
            bottoms = [x.detach() if at in step.detached else x for at, x in enumerate(bottoms)]
        return self._compute(step, bottoms)

    def _compute(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        while self.graph.warnings:
            glog.warn(self.graph.warnings.pop(0))
        try:
            if self.bfloat16 and bottoms:
                return in_bfloat16(step, self.call, bottoms)
            return self.call(step, bottoms)
        except InputError as error:
            raise InputError(f"{step.place}: {error}") from None

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if fusion := self.fusions.get(step):
            step.check(bottoms)
            return fusion(bottoms)
        return self.aliasing.run(step, bottoms) if self.aliasing else step.run(bottoms)

    def outputs(self, placement: Tensor, inner: Mapping[Value, Tensor] | None = None) -> Outputs:
        """With the `inner` blobs added, each as the pass leaves it."""
        outputs = Outputs()
        results = [(value, self.tensors[value]) for value in self.graph.outputs]
        for value, tensor in [*results, *(inner or {}).items()]:
            outputs[value.name] = self.aliasing.content(value, tensor) if self.aliasing else tensor
        outputs.has_loss = self.loss is not None
        outputs.loss = placement.new_zeros(()) if self.loss is None else self.loss
        return outputs


class Repeated(Interpreter):
    """A pass that torch.utils.checkpoint runs again. It must give the first pass's tops."""

    def call(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        module = step.module
        if isinstance(module, Impure):
            hint = "" if bottoms else "; give its tops as inputs"
            is_repeatable = module.is_traceable or isinstance(module, DummyData)
            require(is_repeatable, f"torch.utils.checkpoint cannot run this layer twice{hint}")
        if not hasattr(module, "carried"):
            return super().call(step, bottoms)
        # A recurrent layer ignores what it carries if it is given a state, or all streams start.
        require(
            isinstance(module, Recurrent) and (len(step.tops) > 1 or not bottoms[1][0].any()),
            "it goes on from its last pass, so torch.utils.checkpoint cannot run it twice",
        )
        carried = module.carried
        try:
            return super().call(step, bottoms)
        finally:
            module.carried = carried


def weighted_loss(value: Value, tensor: Tensor) -> Tensor:
    total = tensor.sum() if value.shape else tensor
    return total if value.loss_weight == 1 else total * value.loss_weight


class Stepwise(Interpreter):
    """Keeps every blob, and takes the backward pass one step at a time too."""

    def __init__(
        self, graph: Graph, inputs: Mapping[str, Tensor], observer: Observer | None = None
    ) -> None:
        super().__init__(graph, inputs, observer)
        self.gradients: dict[Value, Tensor] = {}
        self._leaves: dict[Step, list[Tensor]] = {}

    def read(self, step: Step) -> list[Tensor]:
        """Copies that are cut off from the steps before."""
        self._leaves[step] = [
            self.tensors[value].detach().requires_grad_(wanted)
            for value, wanted in zip(step.bottoms, step.propagates, strict=True)
        ]
        return self._leaves[step]

    def backward(self, step: Step) -> None:
        """Adds to the parameters' `grad`, and sets the `gradients` of the bottoms."""
        tops = [value for value in step.tops if self.tensors[value].requires_grad]
        if step.runs_backward and tops:
            torch.autograd.backward(
                [self.tensors[value] for value in tops], list(map(self._arriving, tops))
            )
        for value, leaf in zip(step.bottoms, self._leaves[step], strict=True):
            if leaf.requires_grad:
                self.gradients[value] = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    def _arriving(self, value: Value) -> Tensor:
        if value not in self.gradients:
            return torch.full_like(self.tensors[value], value.loss_weight)
        gradient = self.gradients[value]
        return gradient + value.loss_weight if value.loss_weight else gradient
