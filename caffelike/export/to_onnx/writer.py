"""What an ONNX form writes its nodes with.

A form is `form(g: Writer, layer, *bottoms: Wire)`, and returns the name of its top's tensor, or a
list of names. Tops are float32, as all of Caffe's blobs are.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from torch import Tensor

from caffelike.export.axes import Dims
from caffelike.export.names import Names
from caffelike.export.registry import Forms
from caffelike.graph.model import Step
from caffelike.net.weights import to_numpy

ONNX_FORMS = Forms("ONNX form")
FLOAT, INT64, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
END = 2**63 - 1


@dataclass(frozen=True)
class Wire:
    """A bottom: its tensor's name, and its axes, of which the free ones are strings."""

    name: str
    dims: Dims

    @property
    def rank(self) -> int:
        return len(self.dims)


@dataclass(frozen=True)
class Measured:
    """A length that is known only when the model runs. It takes part in arithmetic with ints."""

    writer: "Writer"
    name: str

    def _apply(self, kind: str, left: "Length", right: "Length") -> "Measured":
        return Measured(self.writer, self.writer.op(kind, [left], [right]))

    def __add__(self, other: "Length") -> "Measured":
        return self._apply("Add", self, other) if other != 0 else self

    def __mul__(self, other: "Length") -> "Measured":
        return self._apply("Mul", self, other) if other != 1 else self

    def __sub__(self, other: "Length") -> "Measured":
        return self._apply("Sub", self, other)

    def __rsub__(self, other: "Length") -> "Measured":
        return self._apply("Sub", other, self)

    def __floordiv__(self, other: "Length") -> "Measured":
        """Only for lengths that are not negative, since ONNX rounds towards zero."""
        return self._apply("Div", self, other)

    __radd__, __rmul__ = __add__, __mul__


Length: TypeAlias = int | Measured
# A tensor or its name; weights; a float32 scalar; int64 lengths; or None for an input left out.
Operand: TypeAlias = Wire | str | Tensor | NDArray[Any] | float | Sequence[Length] | None


class Writer:
    """While a form runs, `absorbed` has the steps that it must do as well, if any."""

    def __init__(self, opset: int, names: Names, *, whole_sequences: bool = False) -> None:
        self.opset, self.whole_sequences, self._names = opset, whole_sequences, names
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.absorbed: list[Step] = []
        self._node_names, self._stem = Names(), ""
        self._known: dict[object, str] = {}

    def begin(self, layer_name: str, absorbed: list[Step]) -> None:
        self._stem, self.absorbed = layer_name or "layer", absorbed

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        names = list(map(self.tensor, inputs))
        outputs = [self._names.claim(f"{self._stem}/{kind}") for _ in range(count)]
        node_name = self._node_names.claim(self._stem)
        self.nodes.append(onnx.helper.make_node(kind, names, outputs, node_name, **attributes))
        return outputs

    def tensor(self, operand: Operand) -> str:
        match operand:
            case None:
                return ""
            case str():
                return operand
            case Wire():
                return operand.name
            case Tensor():
                return self.constant(to_numpy(operand))
            case np.ndarray():
                return self.constant(operand)
            case float() | int():
                return self.constant(np.array(operand, np.float32))
        if all(isinstance(length, int) for length in operand):
            return self.constant(np.array(operand, np.int64))
        parts = [n.name if isinstance(n, Measured) else self.tensor([n]) for n in operand]
        return self.op("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def constant(self, array: NDArray[Any], role: str = "constant") -> str:
        """Shared weights are stored once."""
        key = (array.ctypes.data, array.shape, array.strides)
        if key not in self._known:
            self._known[key] = self._names.claim(f"{self._stem}/{role}")
            self.constants[self._known[key]] = array
        return self._known[key]

    def weights(self, **tensors: Tensor | None) -> list[str]:
        """Constants named after their roles. Those that are None are left out."""
        return [self.constant(to_numpy(t), role) for role, t in tensors.items() if t is not None]

    def length(self, x: Wire, axis: int) -> Length:
        if isinstance(dim := x.dims[axis], int):
            return dim
        return Measured(self, self.op("Gather", self.op("Shape", x), [axis % x.rank]))

    def lengths(self, x: Wire, start: int = 0, stop: int | None = None) -> list[Length]:
        return [self.length(x, axis) for axis in range(x.rank)[start:stop]]

    def count(self, x: Wire, start: int = 0, stop: int | None = None) -> Length:
        """How many values a range of axes holds."""
        lengths: list[Any] = self.lengths(x, start, stop)
        product: Length = math.prod(lengths)
        return product

    def reshape(self, x: Wire | str, lengths: Sequence[Length]) -> str:
        """With a constant shape wherever -1 can stand for the one free axis."""
        if sum(isinstance(length, Measured) or length == -1 for length in lengths) == 1:
            lengths = [length if isinstance(length, int) else -1 for length in lengths]
        return self.op("Reshape", x, lengths)

    def flatten(self, x: Wire, axis: int) -> str:
        """Make one axis of those from `axis` on."""
        if axis == x.rank - 1:
            return x.name
        if axis == 1:
            return self.op("Flatten", x)
        return self.reshape(x, [*self.lengths(x, 0, axis), self.count(x, axis)])

    def reduce(self, kind: str, x: Wire | str, axes: Sequence[int], *, keep: bool = True) -> str:
        """The axes went from attribute to input in opset 13 for sums, and in 18 for the rest."""
        if kind == "ReduceSum" or self.opset >= 18:
            return self.op(kind, x, list(axes), keepdims=int(keep))
        return self.op(kind, x, axes=list(axes), keepdims=int(keep))

    def affine(self, x: Wire | str, scale: float, shift: float = 0) -> str:
        scaled = self.tensor(x) if scale == 1 else self.op("Mul", x, scale)
        return self.op("Add", scaled, shift) if shift else scaled

    def cast(self, x: Wire | str, to: int = FLOAT) -> str:
        return self.op("Cast", x, to=to)
