"""What a source form writes with, and the statements and modules that come of it.

A form is `form(code: Code, layer, *bottoms: Var)`. It returns an expression, which gives a tuple
if there are several tops, or a list with an expression for each top. It may use `torch`, `nn`, `F`
and whatever `LIBRARY` defines.

Until all nets of a project are translated, values and modules go by tokens such as _v3 and _m5.
The same layer on the same tokens is the same statement, which reveals the nets' common part.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from caffelike.errors import blame
from caffelike.export.fork_settings import is_frozen
from caffelike.export.names import Names
from caffelike.export.plan import Operation, Plan
from caffelike.export.port.syntax import Source, identifier
from caffelike.export.registry import Forms
from caffelike.forks.normalization import NVBatchNorm, RunningBN
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import TRAIN
from caffelike.graph.model import Step, Value
from caffelike.layers.activations import Dropout
from caffelike.layers.base import Blob, Layer
from caffelike.layers.normalization import BatchNorm

SOURCE_FORMS = Forms("form in PyTorch source")
_MODULE_ATTRIBUTES = frozenset(dir(nn.Module()))


class Var(Source):
    """A bottom, as code. Only the number of axes of its `shape` holds for every input."""

    shape: Shape

    def __new__(cls, text: str, shape: Shape) -> Self:
        var = super().__new__(cls, text)
        var.shape = shape
        return var


@dataclass(frozen=True)
class Slot:
    """Where a module holds one of Caffe's blobs: `layout` is "", "transposed" or "flat"."""

    attribute: str
    step: Step
    blob: Blob
    layout: str = ""

    @property
    def parameter(self) -> nn.Parameter:
        return self.step.layer.get_parameter(self.blob.name)

    def view(self) -> Tensor:
        """The blob's own memory, in the module's layout."""
        tensor = self.parameter.detach().view(self.blob.shape)
        if self.layout == "transposed":
            return tensor.T
        return tensor.view(-1) if self.layout == "flat" else tensor


@dataclass(eq=False)
class Module:
    step: Step
    constructor: str
    slots: list[Slot]
    # Lines that follow the constructor, with {} for the module.
    afterwards: Sequence[str]
    is_deployed: bool = False
    # In train and in test nets: the mode that it is held in, or None if it follows the net's.
    pins: dict[bool, bool | None] = field(default_factory=dict)
    name: str = ""

    @property
    def has_statistics(self) -> bool:
        return isinstance(self.step.layer, BatchNorm)

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Ours, with BatchNorm's statistics."""
        statistics = list(self.step.layer.parameters()) if self.has_statistics else []
        return statistics + [slot.parameter for slot in self.slots]

    def key(self, slot: Slot) -> str:
        return f"{self.name}.{slot.attribute}".rstrip(".")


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
        self.notes: dict[str, list[str]] = {}
        self._tokens: dict[object, str] = {}
        # In-place Dropout that only the train net has. Elsewhere it would do nothing.
        self._dropouts: dict[str, Statement] = {}
        self._plans = plans
        self.routines = [self._translate(plan) for plan in plans]
        self.attribute_names = self._name_modules()

    @property
    def absorbed(self) -> list[Step]:
        """The steps that the current form must do as well: the Scale after a BatchNorm."""
        return self._operation.absorbed

    def module(
        self,
        constructor: str,
        *,
        layout: str = "",
        modal: bool = False,
        identity: str | None = None,
        afterwards: Sequence[str] = (),
    ) -> Source:
        """Add a module, named after the layer, that holds its blobs under their own names.

        `layout` is that of the weight. A `modal` module acts differently in training. Layers of
        one name in several nets are one module if their `identity`, or constructor, is the same.
        """
        step = self._operation.step
        is_bare = constructor.startswith("nn.Parameter")
        slots = [
            Slot("" if is_bare else blob.name, owner, blob, layout * (blob.name == "weight"))
            for owner in (step, *self.absorbed)
            for blob in owner.layer.declared
            if not isinstance(owner.layer, BatchNorm)
        ]
        new = Module(step, constructor, slots, afterwards)
        key = (step.name, identity or constructor, *map(id, new.parameters))
        token = self._tokens.setdefault(key, f"_m{len(self.modules)}")
        module = self.modules.setdefault(token, new)
        module.is_deployed |= self._plan is self._plans[-1]
        if modal:
            module.pins.setdefault(self._plan.graph.is_train, _pinned_mode(step.layer))
        return Source(token)

    def note(self, difference: str) -> None:
        """Tell the port's README how this layer differs from Caffe's."""
        self.notes.setdefault(difference, []).append(self._operation.step.name)

    def _token(self, key: object, value: Value) -> str:
        token = self._tokens.setdefault(key, f"_v{len(self.blob_names)}")
        self.blob_names.setdefault(token, value.name)
        return token

    def _translate(self, plan: Plan) -> Routine:
        SOURCE_FORMS.require(plan.steps)
        self._plan = plan
        routine = Routine(
            plan, [], {value: self._token(value.name, value) for value in plan.inputs}
        )
        for self._operation in plan.operations:
            with blame(self._operation.step.place):
                self._add(self._operation, routine)
        routine.statements = list(dict.fromkeys(routine.statements))
        return routine

    def _add(self, operation: Operation, routine: Routine) -> None:
        step, tokens = operation.step, routine.tokens
        bottoms = [Var(tokens[value], value.shape) for value in operation.bottoms]
        if operation.rereads:
            result = f"{bottoms[0]}.reshape_as({bottoms[1]})"
        else:
            for index in self._cut_off(step):
                bottoms[index] = Var(f"{bottoms[index]}.detach()", bottoms[index].shape)
            result = SOURCE_FORMS.of(step.layer)(self, step.layer, *bottoms)
        groups = [operation.tops] if isinstance(result, str) else [[top] for top in operation.tops]
        for tops, text in zip(groups, [result] if isinstance(result, str) else result, strict=True):
            if text in self.blob_names:  # The layer changes nothing.
                tokens[tops[0]] = str(text)
                continue
            targets = [self._token((top.name, text, at), top) for at, top in enumerate(tops)]
            tokens.update(zip(tops, targets, strict=True))
            routine.statements.append(Statement(tuple(targets), str(text)))
        if self._plan.graph.is_train and self._is_training_dropout(operation):
            self._dropouts[bottoms[0]] = routine.statements[-1]
        for top in [] if self._plan.graph.is_train else operation.tops:
            while dropout := self._dropouts.get(tokens[top]):
                routine.statements.append(dropout)
                [tokens[top]] = dropout.targets

    def _cut_off(self, step: Step) -> list[int]:
        flags = [] if self._plans[0].graph.force_backward else step.spec.propagate_down
        return [i for i, flag in enumerate(flags) if not flag and step.layer.has_gradient(i)]

    def _is_training_dropout(self, operation: Operation) -> bool:
        step = operation.step
        return (
            type(step.layer) is Dropout
            and step.is_in_place(0)
            and not (operation.rereads or step.spec.HasField("phase"))
            and all(other.name != step.name for plan in self._plans[1:] for other in plan.steps)
        )

    def _name_modules(self) -> Names:
        """The deploy net's weights choose first, so that their keys do not depend on a solver."""

        def wish(module: Module) -> str:
            return identifier(module.step.name, "layer", _MODULE_ATTRIBUTES)

        def rank(module: Module) -> tuple[bool, ...]:
            return not module.parameters, not module.is_deployed, wish(module) != module.step.name

        names = Names(_MODULE_ATTRIBUTES)
        for module in sorted(self.modules.values(), key=rank):
            module.name = names.claim(wish(module))
        return names


def _pinned_mode(layer: Layer) -> bool | None:
    if isinstance(layer, BatchNorm) and layer.param.HasField("use_global_stats"):
        return not layer.uses_stored
    if isinstance(layer, NVBatchNorm | RunningBN) and is_frozen(layer):
        return False
    if isinstance(layer, Dropout) and layer.param.sample_weights_test:
        return True
    return layer.spec.phase == TRAIN if layer.spec.HasField("phase") else None
