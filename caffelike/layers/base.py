"""What a layer type must say about itself, and the registry of types."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, did_you_mean, require
from caffelike.formats.blobs import Shape, Stored, describe
from caffelike.formats.schema import TRAIN, FillerParameter, LayerParameter, LayerState
from caffelike.layers.point import Point
from caffelike.paths import Paths
from caffelike.randomness.generators import Randomness

MANY = math.inf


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


class Trait(Enum):
    """How much of a blob a backward pass needs, or an in-place layer leaves as it was.

    All but the last concern only the places where a gradient arrives.
    """

    SIGN = auto()  # Whether each value is above zero.
    POSITIVE_VALUES = auto()  # The values, given that all are above zero.
    VALUES = auto()
    EVERY_VALUE = auto()


@dataclass(frozen=True)
class Found:
    """What Caffe's backward pass finds in memory, after in-place layers have written over it."""

    bottoms: Sequence[Tensor]
    top: Tensor
    # The tops' gradients.
    gradients: Sequence[Tensor]
    # The first bottom as the forward pass saw it, for what Caffe keeps privately.
    original: Tensor


class Layer(nn.Module):
    """A layer type: its checks and shape rule, its blobs, and its torch form.

    Building a graph calls `configure`, `connect`, `declare` and `top_shapes`, which allocate
    nothing. Building a net then fills the blobs and calls `start`.
    """

    # The *_param blocks that the type reads; `self.param` is the first.
    blocks: ClassVar[tuple[str, ...]] = ()
    bottom_count: ClassVar[tuple[int, float]] = (1, 1)
    top_count: ClassVar[tuple[int, float]] = (1, 1)
    is_loss: ClassVar[bool] = False
    runs_in_place = False
    # Whether passes on equal shapes are the same torch operations, and have no other effect.
    is_recordable = True
    # Its shapes come from code that the prototxt names, which only a run may import.
    needs_user_code: ClassVar[bool] = False
    # Whether `forward` can be taken again for the derivative at other bottoms.
    replayable: ClassVar[bool] = True
    # Why Caffe's gradient is not always the true one. `surrogate` then says what it is.
    gradient_note: ClassVar[str] = ""

    def __init__(self, spec: LayerParameter, net_phase: int, paths: Paths) -> None:
        super().__init__()
        self.spec, self.paths = spec, paths
        self.param: Any = getattr(spec, self.blocks[0]) if self.blocks else None
        self.declared: list[Blob] = []
        self.stated_params = len(spec.param)
        self.training = net_phase == TRAIN

    @property
    def in_train_phase(self) -> bool:
        """Follows train() and eval(), unless the layer's own `phase` field pins it."""
        return bool(self.spec.phase == TRAIN) if self.spec.HasField("phase") else self.training

    @property
    def in_place(self) -> bool:
        return bool(self.spec.top and self.spec.top[:1] == self.spec.bottom[:1])

    def configure(self) -> None:
        """Read and check the settings that do not depend on shapes."""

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

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        """Check the bottoms' shapes and give the tops'. Called again whenever they change."""
        return [bottoms[0]]

    def flops(self, bottoms: Sequence[Shape], tops: Sequence[Shape]) -> int:
        """Of a forward pass: two for a multiply-add, and otherwise one for each value read."""
        return 0 if self.shares_memory() else sum(map(math.prod, bottoms))

    def has_gradient(self, bottom: int) -> bool:
        """False where Caffe stops if it is asked for one."""
        return True

    def reads_bottom(self, index: int) -> Trait | None:
        """What Caffe's backward pass takes from a bottom's own memory."""
        return None

    def reads_top(self) -> Trait | None:
        return None

    def backward(self, found: Found) -> Sequence[Tensor | None] | None:
        """The bottoms' gradients by Caffe's formula, used only where memory was overwritten.

        None means the derivative of `forward`, taken at the bottoms that are found.
        """
        return None

    def surrogate(self, point: Point, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """Tops whose true derivative at `point` is Caffe's gradient. Those left out pass none."""
        return []

    def in_place_keeps(self) -> set[Trait]:
        return set()

    def shares_memory(self) -> bool:
        """Whether Caffe's tops are the first bottom's memory under other names."""
        return False

    def lends_gradient(self) -> bool:
        """Whether in Caffe the first top's gradient is meant to land in the layer's own memory."""
        return False

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """Make what the forward pass needs beside the blobs."""

    def run(self, bottoms: Sequence[Tensor]) -> list[Tensor]:
        """`forward` gives one top as it is, and several in a list."""
        result = self(*bottoms)
        return [result] if isinstance(result, Tensor) else list(result)

    def verify(self) -> None:
        """Raise for a fault that forward passes noted on the device, to spare a read-back."""

    def arrange_stored(self, stored: Sequence[Stored | None]) -> Sequence[Stored | None]:
        """A model's blobs for this layer, in the order and shapes of `declared`."""
        return stored

    def state(self) -> LayerState | None:
        """What a resumed run needs of this layer, beside its blobs."""
        return None

    def restore(self, state: LayerState) -> None:
        """Take up a `state`, or raise InputError if it no longer fits."""

    def blobs(self) -> list[Tensor]:
        tensors = []
        for blob in self.declared:
            tensor = getattr(self, blob.name)
            if blob.detached or blob.statistic:
                tensor = tensor.detach()
            # PERMISSIVE sharing lets layers see one parameter in different shapes.
            tensors.append(tensor if tensor.shape == blob.shape else tensor.view(blob.shape))
        return tensors

    def extra_repr(self) -> str:
        return ", ".join(f"{blob.name}: {describe(blob.shape)}" for blob in self.declared)


LAYER_TYPES: dict[str, type[Layer]] = {}
VARIANTS: dict[str, list[tuple[Callable[[LayerParameter], bool], type[Layer]]]] = {}
LayerType = TypeVar("LayerType", bound=type[Layer])


def register(layer_type: LayerType) -> LayerType:
    """Make a class available under its own name as a layer's `type`."""
    LAYER_TYPES[layer_type.__name__] = layer_type
    return layer_type


def register_variant(
    name: str, applies: Callable[[LayerParameter], bool]
) -> Callable[[LayerType], LayerType]:
    """Let a class take over those layers of type `name` to which it `applies`."""

    def add(layer_type: LayerType) -> LayerType:
        VARIANTS.setdefault(name, []).append((applies, layer_type))
        return layer_type

    return add


def layer_class(spec: LayerParameter) -> type[Layer]:
    for applies, variant in VARIANTS.get(spec.type, []):
        if applies(spec):
            return variant
    if spec.type not in LAYER_TYPES:
        hint = did_you_mean(spec.type, LAYER_TYPES)
        raise InputError(f"type {spec.type!r} is not supported{hint}")
    return LAYER_TYPES[spec.type]


def canonical_axis(axis: int, shape: Shape, field: str) -> int:
    require(
        -len(shape) <= axis < len(shape),
        f"{field} {axis} is out of range for a bottom that is {describe(shape)}",
    )
    return axis % len(shape)


def axis_or_legacy(param: Any, legacy: str) -> int:
    require(
        not (param.HasField(legacy) and param.HasField("axis")), f"give axis or {legacy}, not both"
    )
    return int(getattr(param, legacy) if param.HasField(legacy) else param.axis)


def four_axes(shape: Shape) -> Shape:
    """As Caffe's older layers see a shape: filled up with ones at the end."""
    require(len(shape) <= 4, f"a blob of {describe(shape)} has more than four axes")
    return shape + (1,) * (4 - len(shape))


def listed(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(describe, shapes))


def with_gradient_of(value: Tensor, stand_in: Tensor) -> Tensor:
    """For the layers whose gradient in Caffe is not quite the derivative of their result."""
    return value.detach() + (stand_in - stand_in.detach())


def weight_and_bias(param: Any, weight_shape: Shape) -> list[Blob]:
    """The usual pair, for a block with num_output, bias_term and the two fillers."""
    weight = Blob("weight", weight_shape, param.weight_filler, "weight_filler")
    bias = Blob("bias", (param.num_output,), param.bias_filler, "bias_filler")
    return [weight, bias] if param.bias_term else [weight]
