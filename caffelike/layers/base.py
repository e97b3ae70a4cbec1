"""What a layer type must say about itself, and the registry of types."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from caffelike.errors import InputError, did_you_mean, require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import TRAIN, FillerParameter, LayerParameter
from caffelike.paths import Paths
from caffelike.runtime import Randomness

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


class Trait(Enum):
    """How much of a blob a backward pass needs, or an in-place layer leaves as it was.

    An in-place layer leaves a trait if it does so wherever it lets a gradient through.
    """

    SIGN = auto()  # Whether each value is above zero.
    POSITIVE_VALUES = auto()  # The values, given that all are above zero.
    VALUES = auto()


class Layer(nn.Module):
    """A layer type: its checks and shape rule, its blobs, and its torch form.

    Building a graph calls `configure`, `declare` and `top_shapes`, which allocate nothing.
    Building a net then fills the blobs and calls `start`.
    """

    # The *_param blocks that the type reads; `self.param` is the first.
    blocks: ClassVar[tuple[str, ...]] = ()
    bottom_count: ClassVar[tuple[int, float]] = (1, 1)
    top_count: ClassVar[tuple[int, float]] = (1, 1)
    runs_in_place: ClassVar[bool] = False
    is_loss: ClassVar[bool] = False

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

    def configure(self) -> None:
        """Read and check the settings that do not depend on shapes."""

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

    def has_gradient(self, bottom: int) -> bool:
        return True

    def backward_reads(self) -> tuple[Trait | None, Trait | None]:
        """What Caffe's backward pass takes from the bottoms' and the tops' own memory."""
        return None, None

    def in_place_keeps(self) -> set[Trait]:
        return set()

    def shares_memory(self) -> bool:
        """Whether Caffe's tops are the first bottom's memory under other names."""
        return False

    def start(self, randomness: Randomness, device: torch.device) -> None:
        """Make what the forward pass needs beside the blobs."""

    def verify(self) -> None:
        """Raise for a fault that forward passes noted on the device, to spare a read-back."""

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
LayerType = TypeVar("LayerType", bound=type[Layer])


def register(layer_type: LayerType) -> LayerType:
    """Make a class available under its own name as a layer's `type`."""
    LAYER_TYPES[layer_type.__name__] = layer_type
    return layer_type


def layer_class(name: str) -> type[Layer]:
    if name not in LAYER_TYPES:
        raise InputError(f"type {name!r} is not supported{did_you_mean(name, LAYER_TYPES)}")
    return LAYER_TYPES[name]


def canonical_axis(axis: int, shape: Shape, field: str) -> int:
    require(
        -len(shape) <= axis < len(shape),
        f"{field} {axis} is out of range for a bottom that is {describe(shape)}",
    )
    return axis % len(shape)


def weight_and_bias(param: Any, weight_shape: Shape) -> list[Blob]:
    """The usual pair, for a block with num_output, bias_term and the two fillers."""
    weight = Blob("weight", weight_shape, param.weight_filler, "weight_filler")
    bias = Blob("bias", (param.num_output,), param.bias_filler, "bias_filler")
    return [weight, bias] if param.bias_term else [weight]
