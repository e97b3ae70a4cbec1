"""The statements and modules that a project's nets come to.

Until all nets of a project are translated, values and modules go by tokens such as _v3 and _m5.
The same layer on the same tokens is the same statement, which reveals the nets' common part.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from caffelike.errors import error_context
from caffelike.export.plan import Operation, Plan
from caffelike.export.port import plugins
from caffelike.export.port.syntax import Source, identifier, is_held, literal, source_of
from caffelike.formats.blobs import Array, Shape
from caffelike.graph.model import Step, Value
from caffelike.layers.base import Blob
from caffelike.layers.dropout import Dropout
from caffelike.layers.op import Op
from caffelike.layers.plugin import Plugin
from caffelike.names import Names

_MOST_INLINE_VALUES = 32
_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))


@dataclass(frozen=True)
class Slot:
    """Where a module holds one of Caffe's blobs, and in what shape."""

    attribute: str
    step: Step
    blob: Blob
    shape: Shape
    # Whether the port holds it as a buffer, and not as a parameter.
    is_buffer: bool

    @property
    def parameter(self) -> nn.Parameter:
        return self.step.parameter(self.blob)

    def view(self, tensor: Tensor | None = None) -> Tensor:
        """The blob's own memory, or a `tensor` such as its gradient, in the module's layout."""
        tensor = (self.parameter if tensor is None else tensor).detach().view(self.blob.shape)
        return tensor.T if self.blob.transposed_in_port else tensor.view(self.shape)


@dataclass(eq=False)
class Module:
    step: Step
    constructor: str
    slots: list[Slot]
    # Lines that follow the constructor, with {} for the module.
    afterwards: Sequence[str]
    plugin: Plugin | None = None
    # None for a plug-in, and for a bare parameter.
    op: Op | None = None
    is_deployed: bool = False
    # In train and in test nets: the mode that it is held in, or None if it follows the net's.
    pins: dict[bool, bool | None] = field(default_factory=dict)
    # Its layer's name, and where the net holds it, which differs for a module inside a block.
    name: str = ""
    path: str = ""

    @property
    def has_statistics(self) -> bool:
        return self.step.layer.has_statistics

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Ours, with BatchNorm's statistics."""
        statistics = list(self.step.module.parameters()) if self.has_statistics else []
        return statistics + [slot.parameter for slot in self.slots]

    def key(self, slot: Slot) -> str:
        return f"{self.path}.{slot.attribute}".rstrip(".")


def attribute(path: str) -> str:
    """A path in a state_dict, as code."""
    return re.sub(r"\.(\d+)\b", r"[\1]", path)


@dataclass(frozen=True)
class Statement:
    targets: tuple[str, ...]
    expression: str


@dataclass
class Routine:
    """One net, as statements over tokens."""

    plan: Plan
    statements: list[Statement]
    tokens: dict[Value, str]

    @property
    def inputs(self) -> list[str]:
        return [self.tokens[value] for value in self.plan.inputs]

    @property
    def results(self) -> list[str]:
        values = [*self.plan.outputs.values(), *(value for _, value, _ in self.plan.losses)]
        return [self.tokens[value] for value in values]


class Code:
    """Translates plans. The train net's must be the first, and the deploy net's the last."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.modules: dict[str, Module] = {}
        self.blob_names: dict[str, str] = {}
        # The function or class that each layer of the deploy net comes to.
        self.targets: dict[Step, Callable[..., Any]] = {}
        # What train.py loads from beside itself, by file name.
        self.arrays: dict[str, Array] = {}
        self._tokens: dict[object, str] = {}
        # In-place Dropout that only the train net has. Elsewhere it would do nothing.
        self._dropouts: dict[str, Statement] = {}
        self._plans = plans
        self.routines = [self._translate(plan) for plan in plans]
        self._name_modules()

    def store(self, stem: str, array: Array) -> Source:
        """The path of a file that holds the array. Equal arrays share one."""
        same = [name for name, other in self.arrays.items() if np.array_equal(other, array)]
        name = same[0] if same else f"{stem}.npy"
        if not same and name in self.arrays:
            name = f"{stem}_{len(self.arrays) + 1}.npy"
        self.arrays[name] = array
        return Source(f"HERE / {literal(name)}")

    def _call(self, operation: Operation, bottoms: list[str]) -> str:
        """The expression of a layer's tops."""
        step = operation.step
        if isinstance(step.layer, Plugin):
            return plugins.calling(step.layer, self._hold_plugin(step, step.layer), bottoms)
        op = step.layer.lower_for_port(*(value.shape for value in operation.bottoms))
        if self._plan is self._plans[-1]:
            self.targets[step] = op.target
        if self._plan is not self._plans[-1] and not is_held(op):  # model.py loads no file.
            for key, value in op.kwargs.items():
                if isinstance(value, Tensor) and value.numel() > _MOST_INLINE_VALUES:
                    op.kwargs[key] = Source(f"load_tensor({self.store(key, value.numpy())})")
        if op.before:
            bottoms = [source_of(op.before, bottoms)]
        if not is_held(op):
            return source_of(op, bottoms)
        token = self._hold(operation, op)
        return token if op.target is nn.Parameter else f"{token}({', '.join(bottoms)})"

    def _hold(self, operation: Operation, op: Op) -> str:
        """Add a module, named after the layer. Layers of one name and the same weights are one."""
        step, is_bare = operation.step, op.target is nn.Parameter
        if operation.absorbed:
            op.kwargs["affine"] = True
        with torch.device("meta"):
            shapes = {} if is_bare else {k: v.shape for k, v in op.build().state_dict().items()}
        slots = [
            Slot("" if is_bare else x.name, owner, x, shapes.pop(x.name, x.shape), x.statistic)
            for owner in (step, *operation.absorbed)
            for x in owner.layer.declared
            if not owner.layer.has_statistics
        ]
        new = Module(step, source_of(op), slots, ["{}.bias = None"] if "bias" in shapes else [])
        new.op = None if is_bare else op
        # How fast statistics decay may differ between the nets.
        kind = op.target if step.layer.has_modes and new.parameters else new.constructor
        return self._keep(new, (kind, literal(op.kwargs.get("eps"))))

    def _hold_plugin(self, step: Step, layer: Plugin) -> str:
        pairs = zip(layer.tensor_names, layer.declared, strict=True)
        parameters = dict(layer.module.named_parameters())  # With the frozen ones.
        slots = [Slot(name, step, blob, blob.shape, name not in parameters) for name, blob in pairs]
        # The nets' batch sizes may differ.
        kind = type(layer), layer.param.param_str, *(shape[1:] for shape in layer.first_shapes)
        return self._keep(Module(step, plugins.constructor(layer), slots, [], layer), kind)

    def _keep(self, new: Module, kind: object) -> str:
        step = new.step
        key = (step.name, kind, *map(id, new.parameters))
        token = self._tokens.setdefault(key, f"_m{len(self.modules)}")
        module = self.modules.setdefault(token, new)
        module.is_deployed |= self._plan is self._plans[-1]
        if step.layer.has_modes:
            module.pins.setdefault(self._plan.graph.is_train, step.layer.pinned_mode)
        return token

    def token(self, key: object, name: str) -> str:
        """The same key gets the same token. Its variable is called after `name`."""
        token = self._tokens.setdefault(key, f"_v{len(self.blob_names)}")
        self.blob_names.setdefault(token, name)
        return token

    def new_token(self, name: str) -> str:
        return self.token(object(), name)

    def _translate(self, plan: Plan) -> Routine:
        self._plan = plan
        routine = Routine(
            plan, [], {value: self.token(value.name, value.name) for value in plan.inputs}
        )
        for operation in plan.operations:
            with error_context(operation.step.place):
                self._add(operation, routine)
        routine.statements = list(dict.fromkeys(routine.statements))
        return routine

    def _add(self, operation: Operation, routine: Routine) -> None:
        step, tokens = operation.step, routine.tokens
        bottoms = [tokens[value] for value in operation.bottoms]
        if operation.rereads:
            text = f"{bottoms[0]}.reshape_as({bottoms[1]})"
        else:
            for index in filter(step.layer.has_gradient, step.detached):
                bottoms[index] += ".detach()"
            text = str(self._call(operation, bottoms))
        targets = [
            self.token((top.name, text, at), top.name) for at, top in enumerate(operation.tops)
        ]
        tokens.update(zip(operation.tops, targets, strict=True))
        routine.statements.append(Statement(tuple(targets), text))
        if self._plan.graph.is_train and self._is_training_dropout(operation):
            self._dropouts[bottoms[0]] = routine.statements[-1]
        for top in [] if self._plan.graph.is_train else operation.tops:
            while dropout := self._dropouts.get(tokens[top]):
                routine.statements.append(dropout)
                [tokens[top]] = dropout.targets

    def _is_training_dropout(self, operation: Operation) -> bool:
        step = operation.step
        return (
            type(step.layer) is Dropout
            and step.is_in_place(0)
            and not (operation.rereads or step.spec.HasField("phase"))
            and all(other.name != step.name for plan in self._plans[1:] for other in plan.steps)
        )

    def _name_modules(self) -> None:
        """The deploy net's weights choose first, so that their keys do not depend on a solver."""

        def wish(module: Module) -> str:
            return identifier(module.step.name, "layer", _MODULE_ATTRIBUTES)

        def rank(module: Module) -> tuple[bool, ...]:
            return not module.parameters, not module.is_deployed, wish(module) != module.step.name

        names = Names(_MODULE_ATTRIBUTES)
        for module in sorted(self.modules.values(), key=rank):
            module.name = module.path = names.claim(wish(module))
