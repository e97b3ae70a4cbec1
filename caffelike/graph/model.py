"""The graph: an ordered list of layer steps over values that are each assigned once."""

from dataclasses import dataclass, field

from caffelike.formats.blobs import Shape
from caffelike.formats.schema import LayerParameter
from caffelike.graph.loader import NetDefinition
from caffelike.layers.base import Blob, Layer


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

    @property
    def spec(self) -> LayerParameter:
        return self.layer.spec

    @property
    def name(self) -> str:
        return str(self.spec.name)

    def is_in_place(self, top: int) -> bool:
        return bool(self.spec.top[top : top + 1] == self.spec.bottom[top : top + 1] != [])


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
    """Where in-place layers change what others read. See graph.in_place."""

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

    @property
    def source(self) -> str:
        return self.definition.source

    @property
    def user_code_steps(self) -> list[Step]:
        return [step for step in self.steps if step.layer.needs_user_code]
