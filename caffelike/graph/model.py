"""The graph: an ordered list of layer steps over values that are each assigned once."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, did_you_mean
from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerParameter, LayerState
from caffelike.graph.loader import NetDefinition
from caffelike.layers.base import Blob, Layer
from caffelike.layers.indices import IndexGuard
from caffelike.layers.op import Op


@dataclass(eq=False)
class Value:
    """A blob as one layer leaves it. An in-place layer makes a new value of the same name."""

    name: str
    shape: Shape
    # Values of one buffer are the same memory in Caffe.
    buffer: object
    loss_weight: float = 0


@dataclass(eq=False)
class Step:
    layer: Layer
    bottoms: list[Value]
    tops: list[Value]
    # The file and layer, for messages.
    place: str
    # What Caffe's backward pass does here.
    runs_backward: bool = False
    propagates: list[bool] = field(default_factory=list)
    # The bottoms through which autograd must pass no gradient.
    detached: tuple[int, ...] = ()

    @property
    def spec(self) -> LayerParameter:
        return self.layer.spec

    @property
    def name(self) -> str:
        return str(self.spec.name)

    def is_in_place(self, top: int) -> bool:
        return top < min(len(self.tops), len(self.bottoms)) and (
            self.tops[top].name == self.bottoms[top].name
        )

    def bind(self, layers: nn.ModuleDict, key: str, module: nn.Module, before: Op | None) -> None:
        """From here on the step can run. Its module is whatever `layers` holds under `key`."""
        layers[key] = module
        self._layers, self._key, self._built = layers, key, module
        self._before = None if before is None else (before.target.__name__, before.args)
        self._shapes = [bottom.shape for bottom in self.bottoms]
        self._indices, self.guard = self.layer.indices(*self._shapes), IndexGuard()
        self.has_views = False
        # The tensors that the net gave the module, by name.
        self.given: dict[str, Tensor] = {}
        self._settings = {} if self.layer.is_own_module else _settings_of(module)
        self._sizes = _sizes_of(module)
        # The names under which the module looks for parameters, such as a bias that it lacks.
        self._slots = {*module._parameters, *(blob.name for blob in self.layer.declared)}

    def replace_layer(self, layer: Layer, op: Op) -> None:
        """For a layer without blobs, whose tops keep their shapes."""
        self.layer = layer
        self.bind(self._layers, self._key, op.build(), op.before)

    def hold(self, module: nn.Module) -> None:
        """For a step that never runs, and only has blobs."""
        self._layers, self._key = nn.ModuleDict({"blobs": module}), "blobs"

    @property
    def key(self) -> str:
        """The name of its module, and so of its entries in a state_dict."""
        return self._key

    @property
    def module(self) -> nn.Module:
        if (module := self._layers._modules.get(self._key)) is None:
            raise InputError(f"{self.place}: it was deleted; put nn.Identity() in its place")
        return module

    @property
    def is_replaced(self) -> bool:
        return self.module is not self._built

    @property
    def is_edited(self) -> bool:
        """Whether the module is replaced, or has other settings or parameters than it was given."""
        module = self.module
        return not (
            module is self._built
            and self._settings.items() <= vars(module).items()
            and self._sizes == _sizes_of(module)
        )

    @property
    def keeps_fields(self) -> bool:
        """Whether the layer still describes the module, as after pruning."""
        module = self.module
        if self.is_replaced or not self._settings.items() <= vars(module).items():
            return False
        names = {*self._sizes, *(name.removesuffix("_orig") for name in _sizes_of(module))}
        sizes = {name: getattr(getattr(module, name, None), "shape", None) for name in names}
        return sizes == self._sizes

    def parameter(self, blob: Blob) -> nn.Parameter:
        tensor: nn.Parameter = getattr(self.module, blob.name)
        return tensor

    def set_parameter(self, blob: Blob, tensor: nn.Parameter) -> None:
        setattr(self.module, blob.name, tensor)
        self.given[blob.name], self._sizes = tensor, _sizes_of(self.module)
        is_view = blob.detached or tensor.shape != blob.shape
        self.has_views |= is_view and not self.layer.is_own_module

    def blobs(self) -> list[Tensor]:
        return [blob.seen_in(self.module) for blob in self.layer.declared]

    def learners(self) -> list[nn.Parameter]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def check(self, bottoms: Sequence[Tensor]) -> None:
        if [bottom.shape for bottom in bottoms] != self._shapes:
            shapes = [tuple(bottom.shape) for bottom in bottoms]
            self.layer.reshape(*shapes)
            self._shapes, self._indices = shapes, self.layer.indices(*shapes)

    def run(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Call the module on checked bottoms. `guard.verify` completes the check of indices."""
        if self.is_edited:
            self._require_parameters_read()
            return self.call_on_copies(bottoms)
        self.check(bottoms)
        arranged = [self.layer.arrange(bottom) for bottom in bottoms]
        if (rule := self._indices) and rule.kind:
            arranged[rule.bottom] = self.guard.admit(arranged[rule.bottom], rule)
        tops, found = self.call(arranged), vars(self._built).items()
        if not self._settings.items() <= found:  # What the module itself changes is no edit.
            self._settings = dict(pair for pair in self._settings.items() if pair in found)
        return tops

    def _require_parameters_read(self) -> None:
        """A hook may read a parameter of any name, as pruning's does. The module cannot."""
        module = self.module
        if self.is_replaced or module._forward_pre_hooks or module._forward_hooks:
            return
        for name in _sizes_of(module).keys() - self._slots:
            hint = did_you_mean(name, self._slots)
            raise InputError(f"its module never reads the new parameter {name!r}{hint}")

    def call_on_copies(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """The user's module may work in place, and count on torch's usual layout."""
        return self.call([x.clone(memory_format=torch.contiguous_format) for x in bottoms])

    def adapt(self, bottoms: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._before is None:
            return bottoms
        return [getattr(bottoms[0], self._before[0])(*self._before[1])]

    def call(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        if self.has_views and not self.is_replaced:
            views = {blob.name: blob.seen_in(self.module) for blob in self.layer.declared}
            result = torch.func.functional_call(self.module, views, tuple(self.adapt(bottoms)))
        else:
            result = self.module(*self.adapt(bottoms))
        return list(result) if isinstance(result, list | tuple) else [result]

    def state(self) -> LayerState | None:
        return None if self.is_replaced else self.layer.state_in(self.module)

    def restore(self, state: LayerState) -> None:
        self.layer.restore_in(self.module, state)


def _settings_of(module: nn.Module) -> dict[str, object]:
    return {
        name: copy(value)
        for name, value in vars(module).items()
        if isinstance(value, float | int | str | tuple | list | None) or name == "kwargs"
        if name != "training" and not name.startswith("_")
    }


def _sizes_of(module: nn.Module) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in module._parameters.items() if x is not None}


@dataclass(frozen=True, eq=False)
class Use:
    """One of a layer's blobs, as a user of a parameter."""

    step: Step
    blob: Blob
    learns: bool


@dataclass(eq=False)
class Parameter:
    """An entry of the parameter table. The first use owns the shape and the first values."""

    uses: list[Use]
    lr_mult: float = 1
    decay_mult: float = 1


@dataclass(frozen=True)
class StaleReads:
    """Which bottoms, and whether the first top, a step's backward pass finds overwritten."""

    bottoms: list[int]
    top: bool
    writer: Step
    # The `writer` is a Flatten that keeps the gradient from the step altogether.
    lost: bool = False


@dataclass
class Overwrites:
    """Where in-place layers change what others read. See graph.aliasing."""

    # Values that their reader finds overwritten, and the last step that does it.
    inputs: dict[Value, Step] = field(default_factory=dict)
    gradients: dict[Step, StaleReads] = field(default_factory=dict)
    # Those whose contents a pass must follow.
    buffers: set[object] = field(default_factory=set)

    def __bool__(self) -> bool:
        """False for most nets."""
        return bool(self.buffers or self.gradients)


@dataclass
class Graph:
    definition: NetDefinition
    name: str
    is_train: bool
    force_backward: bool
    steps: list[Step]
    # In Caffe's order, with frozen blobs and statistics, since solver history follows it.
    parameters: list[Parameter]
    inputs: list[Value]
    outputs: list[Value]
    debug_info: bool = False
    overwrites: Overwrites = field(default_factory=Overwrites)
    # Where a fork would compute something else. They wait for the first pass, as weights may tell.
    warnings: list[str] = field(default_factory=list)

    @property
    def source(self) -> str:
        return self.definition.source

    @property
    def user_code_steps(self) -> list[Step]:
        return [step for step in self.steps if step.layer.needs_user_code]
