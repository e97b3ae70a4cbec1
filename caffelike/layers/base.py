"""What a layer type must say about itself, and the registry of types."""

import math
from collections import UserDict
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from importlib import import_module
from inspect import getfullargspec
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from caffelike import hooks
from caffelike.errors import InputError, did_you_mean, require
from caffelike.formats.blobs import Shape, Stored, describe
from caffelike.formats.kinds import KINDS
from caffelike.formats.recognition import NAMES
from caffelike.formats.schema import TRAIN, FillerParameter, LayerParameter, LayerState
from caffelike.formats.unknown_fields import refusal
from caffelike.layers.indices import Indices
from caffelike.layers.onnx_writer import Wire
from caffelike.layers.op import Op
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness

MANY = math.inf
_OWN_BLOCKS = {
    block.message_type.name.removesuffix("Parameter"): (block.name,)
    for block in LayerParameter.DESCRIPTOR.fields
    if block.name.endswith("_param")
}


@dataclass
class Blob:
    """One of a layer's weight arrays, as the layer sees it."""

    name: str
    shape: Shape
    filler: FillerParameter = field(default_factory=FillerParameter)
    filler_field: str = "filler"
    # Kept up by the forward pass, and never given a gradient.
    statistic: bool = False
    # Shared with a layer that trains it, while this one does not.
    detached: bool = False
    # Gets a gradient, which counts towards clipping, even with lr_mult: 0.
    never_frozen: bool = False
    # A port's module holds it transposed.
    transposed_in_port: bool = False

    def seen_in(self, module: nn.Module) -> Tensor:
        """PERMISSIVE sharing lets layers see one parameter in different shapes."""
        tensor: Tensor = getattr(module, self.name)
        return (tensor.detach() if self.detached or self.statistic else tensor).view(self.shape)


class Content(Enum):
    """How much of a blob a backward pass needs, or an in-place layer leaves as it was.

    All but the last concern only the places where a gradient arrives.
    """

    SIGN = auto()  # Whether each value is above zero.
    POSITIVE_VALUES = auto()  # The values, given that all are above zero.
    VALUES = auto()
    EVERY_VALUE = auto()


@dataclass(frozen=True)
class Reads:
    """What Caffe's backward pass takes from the memory of a layer's bottoms and first top."""

    bottoms: Content | None = None
    top: Content | None = None
    # The index of a bottom that it does not read.
    except_bottom: int | None = None

    def bottom(self, index: int) -> Content | None:
        return None if index == self.except_bottom else self.bottoms


@dataclass(frozen=True)
class SavedTensors:
    """What Caffe's backward pass finds in memory, after in-place layers have written over it."""

    bottoms: Sequence[Tensor]
    top: Tensor
    # The tops' gradients.
    gradients: Sequence[Tensor]
    # The first bottom as the forward pass saw it, for what Caffe keeps privately.
    original: Tensor
    module: Any


class Point(TorchFunctionMode):
    """Where finite differences are taken. The first pass is there; later ones move a value.

    Within `with point:`, whatever is detached stays as it was in the first pass.
    """

    def __init__(self, module: Any, gradients: Sequence[Tensor]) -> None:
        super().__init__()
        self.module = module
        # Those that arrive at the tops.
        self.gradients = gradients
        self._held: list[Tensor] = []
        self._calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.hold(args[0]) if func is Tensor.detach else func(*args, **(kwargs or {}))

    def start_pass(self) -> None:
        self._calls = 0

    def hold(self, x: Tensor) -> Tensor:
        """`x` as the same call saw it in the first pass: a `detach` for finite differences."""
        if self._calls == len(self._held):
            self._held.append(x.clone())
        self._calls += 1
        return self._held[self._calls - 1]

    def scale_gradient(self, x: Tensor, factor: Tensor) -> Tensor:
        held = self.hold(x)
        return held + (x - held) * self.hold(factor)


class Layer:
    """A layer type: its fields, shape rule and blobs, its torch form and its ONNX form.

    A layer describes, and holds no tensor. Building a graph calls `configure`, `connect`,
    `declare` and `reshape`. Building a net then fills the blobs, and gives them to the module
    that `lower` describes.
    """

    # The *_param blocks that the type reads; `self.param` is the first. By default it is the
    # one that the schema names after the type, as ELUParameter is after ELU.
    blocks: ClassVar[tuple[str, ...]] = ()
    # The least and the most. A `top_shapes` that names its bottoms says how many they are.
    bottom_count: ClassVar[tuple[int, float]] = (1, 1)
    top_count: ClassVar[tuple[int, float]] = (1, 1)
    # The fields of the first block that `configure` requires to be above 0.
    positive_fields: ClassVar[tuple[str, ...]] = ()
    runs_in_place = False
    # Its shapes come from code that the prototxt names, which only a run may import.
    needs_user_code: ClassVar[bool] = False
    # It is a plug-in, and so takes the fields that the schema lacks.
    takes_fork_fields: ClassVar[bool] = False
    # Whether it is an `Impure`, and whether its forward pass is plain torch.
    is_own_module, is_traceable = False, True
    # Whether its module can be run again, for the derivative at other bottoms.
    replayable: ClassVar[bool] = True
    # Why Caffe's gradient is not always the true one. `surrogate` then says what it is.
    gradient_note: ClassVar[str] = ""
    # Whether it acts differently in training, and whether it then draws random numbers.
    has_modes = draws = False
    # Whether a replay of its torch operations does all that it does. It must not look at values,
    # take them from the host, or change anything but its parameters and buffers.
    is_capturable = True
    # Whether its result jumps when rounding turns a near tie round.
    chooses = False
    # Whether only positive bottoms give a finite result.
    needs_positive = False
    # The axis of its tops whose length depends on the values that come in.
    varying_axis: ClassVar[int | None] = None
    # The axis of its first bottom that counts the items. None if it takes only one item.
    batch_axis: ClassVar[int | None] = 0
    # False if its tops depend only on its bottoms' shapes.
    reads_values: ClassVar[bool] = True
    # Whether its blobs are running sums of its bottom's means and variances, and their count.
    has_statistics: ClassVar[bool] = False
    # Whether a pass starts from a state that the last one left in its module.
    carries_state = False
    # Whether its module is an `nn.recurrent.Recurrent`. A GPU captures that, with `CarriedState`.
    is_recurrent: ClassVar[bool] = False
    # Whether its top is a new tensor that its backward pass does not need, so may be written over.
    has_spare_top = False
    # Whether it may compute in bfloat16. Losses and the rarer layers stay in float32.
    suits_bfloat16 = False
    # Whether its ONNX form may take its module's place in inference, for speed.
    suits_onnxruntime = True
    # The modules that `fields_of` reads. A subclass does not inherit them.
    modules_read: ClassVar[tuple[type[nn.Module], ...]] = ()

    def __init_subclass__(cls) -> None:
        """A class that has the name of a declared kind runs that type."""
        super().__init_subclass__()
        if "top_shapes" in vars(cls) and not (rule := getfullargspec(cls.top_shapes)).varargs:
            cls.bottom_count = len(rule.args) - 1 - len(rule.defaults or ()), len(rule.args) - 1
        if cls.__name__ in KINDS and not cls.takes_fork_fields:
            LAYER_TYPES.so_far.setdefault(cls.__name__, cls)
            cls.blocks = cls.blocks or _OWN_BLOCKS.get(cls.__name__, ())

    def __init__(self, spec: LayerParameter, net_phase: int, paths: Paths) -> None:
        super().__init__()
        if spec.fork_field and not self.takes_fork_fields:
            raise InputError(f"only a plug-in can take {spec.fork_field[0][:200]}")
        self.spec, self.paths = spec, paths
        self.declared: list[Blob] = []
        self.stated_params = len(spec.param)
        self.training = net_phase == TRAIN

    @property
    def param(self) -> Any:
        return getattr(self.spec, self.blocks[0]) if self.blocks else None

    @property
    def pinned_mode(self) -> bool | None:
        """The mode that its module stays in, whatever the net's. True is training."""
        return bool(self.spec.phase == TRAIN) if self.spec.HasField("phase") else None

    @property
    def in_train_phase(self) -> bool:
        return self.training if (pinned := self.pinned_mode) is None else pinned

    @property
    def in_place(self) -> bool:
        return bool(self.spec.top and self.spec.top[:1] == self.spec.bottom[:1])

    # Fields and shapes.

    @staticmethod
    def spell_out(spec: LayerParameter, earlier: Sequence[LayerParameter]) -> None:
        """Write into a layer the fields that its fork works out from the layers before it."""

    @staticmethod
    def edit_for_deploy(spec: LayerParameter) -> None:
        """Take out the settings that serve only a train/val net."""

    def configure(self) -> None:
        """Read and check the settings that do not depend on shapes."""
        for name in self.positive_fields:
            require(getattr(self.param, name) > 0, f"{self.blocks[0]}.{name} must be positive")

    def connect(self) -> None:
        """Open what Caffe opens when it creates the layer."""

    def ignored_fields(self) -> list[str]:
        """Fields that are set, but have no effect in Caffe either."""
        return [
            described.name
            for described, _ in self.spec.ListFields()
            if described.name.endswith("_param") and described.name not in self.blocks
        ]

    def declare(self, *bottoms: Shape) -> list[Blob]:
        """The blobs, in Caffe's order, given the first shapes that the layer sees."""
        return []

    def top_shapes(self, *bottoms: Any, **_: Any) -> list[Shape]:
        """The shape rule, which changes nothing. A type may give each bottom's shape a name."""
        return [bottoms[0]] * len(self.spec.top)

    def reshape(self, *bottoms: Shape) -> list[Shape]:
        """`top_shapes`, whose errors need not repeat the bottoms' shapes, since this adds them."""
        try:
            return self.top_shapes(*bottoms)
        except InputError as error:
            if not bottoms:
                raise
            subject = "bottoms are" if len(bottoms) > 1 else "bottom is"
            raise InputError(f"{error}; the {subject} {listed(bottoms)}") from None

    def indices(self, *bottoms: Shape) -> Indices | None:
        """Which bottom, if any, holds labels, indices or flags."""
        return None

    def draw_last_bottom(self, generator: torch.Generator, *bottoms: Shape) -> Tensor | None:
        """Random values for a check, where normal draws would test nothing."""
        return None

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        """Of a forward pass: two for a multiply-add, and otherwise one for each value read."""
        return 0 if self.shares_memory else sum(map(math.prod, bottoms))

    # The torch form and the ONNX form.

    def lower(self, *bottoms: Shape) -> Op:
        """It must hold for all shapes with the same numbers of axes and of channels.

        A module has the layer's blobs under their declared names.
        """
        raise InputError(f"type {type(self).__name__!r} has no form in PyTorch source")

    def lower_for_port(self, *bottoms: Shape) -> Op:
        """For the few types that a port stores as torch does, and not as Caffe does."""
        return self.lower(*bottoms)

    @classmethod
    def fields_of(cls, module: Any, bottom: Shape) -> dict[str, Any]:
        """The way back: the first block's fields for a module that a user has put in or edited.

        What they cannot express need not be refused, since the results are compared.
        """
        return {}

    def build(self, op: Op, randomness: Randomness) -> nn.Module:
        """The module. A type may give a subclass that draws from Caffe's stream, or is faster."""
        return op.build()

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """Only a layer that is its own module has anything to make beside the blobs."""

    def arrange(self, bottom: Tensor) -> Tensor:
        """A bottom in the memory layout in which the module is fastest."""
        return bottom

    onnx: ClassVar[Callable[..., Wire | list[Wire]] | None] = None

    def channel_map(self, blobs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The factor and shift for each channel, if the layer comes to that."""
        raise NotImplementedError

    # What Caffe's backward pass does, and what it finds in memory.

    # Whether Caffe's tops are the first bottom's memory under other names.
    shares_memory = False
    # Whether in Caffe the first top's gradient is meant to land in the layer's own memory.
    lends_gradient = False
    reads = Reads()
    in_place_keeps: Set[Content] = frozenset()
    # How many of the first bottoms can get a gradient.
    gradient_count: float = MANY

    def has_gradient(self, bottom: int) -> bool:
        """False where Caffe stops if it is asked for one."""
        return bottom < self.gradient_count

    def backward(self, saved: SavedTensors) -> Sequence[Tensor | None] | None:
        """The bottoms' gradients by Caffe's formula, used only where memory was overwritten.

        None means the module's derivative, taken at the bottoms that are found.
        """
        return None

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Tops whose true derivative at `point` is Caffe's gradient. Those left out pass none.

        Most modules state that gradient by what they detach, and so need no other formula.
        """
        with point:
            tops = point.module(*bottoms)
        return [tops] if isinstance(tops, Tensor) else list(tops)

    # What is stored.

    def arrange_stored(self, stored: Sequence[Stored | None]) -> Sequence[Stored | None]:
        """A model's blobs for this layer, in the order and shapes of `declared`."""
        return stored

    def state_in(self, module: nn.Module) -> LayerState | None:
        """What a resumed run needs of this layer, beside its blobs."""
        return None

    def restore_in(self, module: nn.Module, state: LayerState) -> None:
        """Take up a state, or raise InputError if it no longer fits."""


class Impure(Layer, nn.Module):
    """A layer that reads or writes files, or calls the user's Python. It is its own module."""

    is_capturable = False
    is_own_module = True
    # Whether its forward pass is plain torch all the same.
    is_traceable = False
    # An empty tensor from `start`, which moves with the module and so tells where tops belong.
    placement: Tensor

    @property
    def title(self) -> str:
        return f"layer {self.spec.name!r}"

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """Make what the forward pass needs beside the blobs."""
        self.register_buffer("placement", torch.empty(0, device=device), persistent=False)

    def blobs(self) -> list[Tensor]:
        return [blob.seen_in(self) for blob in self.declared]


Entry = TypeVar("Entry")


@cache
def _import_layer_modules() -> None:
    for name in hooks.LAYER_MODULES:
        import_module(name)


class _Registry(UserDict[str, Entry]):
    """A dict whose first use imports the forks' layers, which add themselves to `so_far`."""

    def __init__(self, so_far: dict[str, Entry]) -> None:
        self.so_far = so_far

    @property
    def data(self) -> dict[str, Entry]:  # type: ignore[override]
        _import_layer_modules()
        return self.so_far


LAYER_TYPES: _Registry[type[Layer]] = _Registry({})
# The types that each dialect changes.
CHANGED_TYPES: _Registry[set[str]] = _Registry({name: set() for name in NAMES})
VARIANTS: _Registry[list[tuple[Callable[[LayerParameter], bool], type[Layer]]]] = _Registry({})
LayerType = TypeVar("LayerType", bound=type[Layer])


def register_variant(
    name: str, applies: Callable[[LayerParameter], bool] = lambda spec: True, *, dialect: str = ""
) -> Callable[[LayerType], LayerType]:
    """Let a class take over those layers of type `name` to which it `applies`.

    With `dialect`, a name that its fork declares, it does so only in that fork's nets.
    """

    def add(layer_type: LayerType) -> LayerType:
        layer_type.blocks = layer_type.blocks or _OWN_BLOCKS.get(name, ())
        variants = VARIANTS.so_far.setdefault(name, [])
        if dialect:
            CHANGED_TYPES.so_far[dialect].add(name)
            variants.insert(0, (lambda spec: spec.dialect == dialect and applies(spec), layer_type))
        else:
            variants.append((applies, layer_type))
        return layer_type

    return add


def layer_class(spec: LayerParameter) -> type[Layer]:
    is_replaced = LAYER_TYPES.get(spec.type, Layer).takes_fork_fields
    for applies, variant in [] if is_replaced else VARIANTS.get(spec.type, []):
        if applies(spec):
            return variant
    if spec.type not in LAYER_TYPES:
        raise InputError(describe_unknown_type(spec.type))
    return LAYER_TYPES[spec.type]


def describe_unknown_type(kind: str) -> str:
    hint = did_you_mean(kind, LAYER_TYPES)
    return refusal(kind, "type") or f"type {kind!r} is not supported{hint}"


def canonical_axis(axis: int, shape: Shape, field: str) -> int:
    require(
        -len(shape) <= axis < len(shape), f"{field} {axis} is out of range for {len(shape)} axes"
    )
    return axis % len(shape)


def axis_or_legacy(param: Any, legacy: str) -> int:
    require(
        not (param.HasField(legacy) and param.HasField("axis")), f"give axis or {legacy}, not both"
    )
    return int(getattr(param, legacy) if param.HasField(legacy) else param.axis)


def four_axes(shape: Shape) -> Shape:
    """As Caffe's older layers see a shape: filled up with ones at the end."""
    require(len(shape) <= 4, f"it takes at most four axes, not {len(shape)}")
    return shape + (1,) * (4 - len(shape))


def require_images(*shapes: Shape) -> None:
    require(all(len(shape) == 4 for shape in shapes), "it takes images, which have four axes")


def require_channels(shape: Shape, count: int) -> None:
    require(shape[1:2] == (count,), f"it takes {count} channels")


def listed(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(describe, shapes))


def weight_and_bias(param: Any, weight_shape: Shape) -> list[Blob]:
    """The usual pair, for a block with num_output, bias_term and the two fillers."""
    weight = Blob("weight", weight_shape, param.weight_filler, "weight_filler")
    bias = Blob("bias", (param.num_output,), param.bias_filler, "bias_filler")
    return [weight, bias] if param.bias_term else [weight]
