"""What a layer's `onnx` method writes its nodes with.

It returns its top's `Wire`, or a list of them. Tops are float32, as all of Caffe's blobs are.
Nodes are given as in opset 13. The onnx package is needed only once they are saved.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from caffelike.formats.blobs import Shape
from caffelike.names import Names

FLOAT, INT64, BOOL = 1, 7, 9  # As in onnx.TensorProto.
END = 2**63 - 1
# A length; or for a free axis, a name.
Dims = tuple[int | str, ...]
# For a free axis that equals none of the inputs'.
UNNAMED = "?"
# By operator: the opset from which its second input takes the place of an attribute.
_FORMER_ATTRIBUTES = {
    "Split": (13, "split"),
    **dict.fromkeys(["Squeeze", "Unsqueeze", "ReduceSum"], (13, "axes")),
    **{f"Reduce{kind}": (18, "axes") for kind in ("L1", "Max", "Mean", "Min", "SumSquare")},
}


@dataclass
class Node:
    kind: str
    input: list[str]
    output: list[str]
    name: str
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Wire:
    """A tensor of the graph. Arithmetic on it writes nodes, and so does `x[..., start:stop]`."""

    writer: "Writer"
    name: str
    # Only a layer's bottoms have these: the axes, of which the free ones are strings, and the
    # shape that the prototxt gives.
    dims: Dims = ()
    shape: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.dims)

    def _apply(self, kind: str, *operands: Any) -> Self:
        return type(self)(self.writer, self.writer.op(kind, *operands).name)

    def __add__(self, other: "Wire | float") -> Self:
        return self if other == 0 else self._apply("Add", self, other)

    def __mul__(self, other: "Wire | float") -> Self:
        return self if other == 1 else self._apply("Mul", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Wire | float") -> Self:
        return self if other == 0 else self._apply("Sub", self, other)

    def __truediv__(self, other: "Wire | float") -> Self:
        return self._apply("Div", self, other)

    def __getitem__(self, index: tuple[EllipsisType, slice]) -> "Wire":
        return self.writer.op("Slice", self, [index[1].start or 0], [index[1].stop or END], [-1])


class Measured(Wire):
    """A length that is known only when the model runs. It takes part in arithmetic with ints."""

    def _apply(self, kind: str, *operands: Any) -> Self:
        return super()._apply(kind, *([length] for length in operands))

    def __rsub__(self, other: int) -> Self:
        return self._apply("Sub", other, self)

    def __floordiv__(self, other: "Length") -> Self:
        """Only for lengths that are not negative, since ONNX rounds towards zero."""
        return self._apply("Div", self, other)


Length: TypeAlias = int | Measured
# A tensor; weights; a float32 scalar; int64 lengths; or None for an input that is left out.
Operand: TypeAlias = Wire | Tensor | NDArray[Any] | float | Sequence[Length] | None


class Writer:
    """`blobs` are the current layer's. If it takes in the layers after it, `absorbed` has the
    factor and the shift that they come to for each channel. A detector leaves in `candidates` the
    tensors that go into its suppression."""

    # Whether to give up the usual nodes where onnxruntime rounds their small results to zero.
    keeps_tails = False

    def __init__(self, opset: int, names: Names, *, whole_sequences: bool = False) -> None:
        self.opset, self.whole_sequences, self._names = opset, whole_sequences, names
        self.nodes: list[Node] = []
        self.constants: dict[str, NDArray[Any]] = {}
        self.blobs: list[Tensor] = []
        self.absorbed: tuple[Tensor, Tensor] | None = None
        self.candidates: dict[str, Wire] = {}
        self._node_names, self._stem = Names(), ""
        self._known: dict[object, str] = {}

    def begin(
        self, name: str, blobs: Sequence[Tensor] = (), absorbed: tuple[Tensor, Tensor] | None = None
    ) -> None:
        self._stem, self.blobs, self.absorbed = name or "layer", list(blobs), absorbed
        self.candidates = {}

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> Wire:
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[Wire]:
        """A node with `count` outputs."""
        since, attribute = _FORMER_ATTRIBUTES.get(kind, (0, ""))
        if self.opset < since and inputs[1:]:
            inputs, attributes = inputs[:1], attributes | {attribute: inputs[1]}
        if self.opset < 13 and kind == "Resize":  # An input that is left out had to be empty.
            inputs = tuple(self.floats([]) if x is None else x for x in inputs)
        names = [self.tensor(operand).name for operand in inputs]
        outputs = [self._names.claim(f"{self._stem}/{kind}") for _ in range(count)]
        node_name = self._node_names.claim(self._stem)
        self.nodes.append(Node(kind, names, outputs, node_name, attributes))
        return [Wire(self, name) for name in outputs]

    def tensor(self, operand: Operand) -> Wire:
        match operand:
            case None:
                return Wire(self, "")
            case Wire():
                return operand
            case Tensor():
                return self.constant(operand.numpy(force=True))
            case np.ndarray():
                return self.constant(operand)
            case float() | int():
                return self.constant(np.array(operand, np.float32))
        if all(isinstance(length, int) for length in operand):
            return self.constant(np.array(operand, np.int64))
        parts = [n if isinstance(n, Measured) else self.tensor([n]) for n in operand]
        return self.op("Concat", *parts, axis=0) if parts[1:] else parts[0]

    def constant(self, array: NDArray[Any], role: str = "constant") -> Wire:
        """Shared weights are stored once."""
        key = (array.ctypes.data, array.shape, array.strides)
        if key not in self._known:
            self._known[key] = self._names.claim(f"{self._stem}/{role}")
            self.constants[self._known[key]] = array
        return Wire(self, self._known[key])

    def weights(self, **tensors: Tensor | None) -> list[Wire]:
        """Constants named after their roles. Those that are None are left out."""
        given = {role: tensor for role, tensor in tensors.items() if tensor is not None}
        return [self.constant(tensor.numpy(force=True), role) for role, tensor in given.items()]

    def length(self, x: Wire, axis: int) -> Length:
        if isinstance(dim := x.dims[axis], int):
            return dim
        return Measured(self, self.op("Gather", self.op("Shape", x), [axis % x.rank]).name)

    def lengths(self, x: Wire, start: int = 0, stop: int | None = None) -> list[Length]:
        return [self.length(x, axis) for axis in range(x.rank)[start:stop]]

    def count(self, x: Wire, start: int = 0, stop: int | None = None) -> Length:
        """How many values a range of axes holds."""
        lengths: list[Any] = self.lengths(x, start, stop)
        product: Length = math.prod(lengths)
        return product

    def reshape(self, x: Wire, lengths: Sequence[Length]) -> Wire:
        """With a constant shape wherever -1 can stand for the one free axis."""
        if sum(isinstance(length, Measured) or length == -1 for length in lengths) == 1:
            lengths = [length if isinstance(length, int) else -1 for length in lengths]
        return self.op("Reshape", x, lengths)

    def flatten(self, x: Wire, axis: int) -> Wire:
        """Make one axis of those from `axis` on."""
        if axis == x.rank - 1:
            return x
        if axis == 1:
            return self.op("Flatten", x)
        return self.reshape(x, [*self.lengths(x, 0, axis), self.count(x, axis)])

    def reduce(self, kind: str, x: Wire, axes: Sequence[int], *, keep: bool = True) -> Wire:
        return self.op(kind, x, list(axes), keepdims=int(keep))

    def elu(self, x: Wire, alpha: float) -> Wire:
        if not self.keeps_tails:
            return self.op("Elu", x, alpha=alpha)
        # exp(x) - 1 is tanh(x / 2) * (exp(x) + 1), in which nothing cancels.
        below = self.op("Min", x, 0)
        tail = self.op("Tanh", below * 0.5) * (self.op("Exp", below) * alpha + alpha)
        return self.op("Relu", x) + tail

    def cast(self, x: Wire, to: int = FLOAT) -> Wire:
        return self.op("Cast", x, to=to)

    def floats(self, values: Any) -> Wire:
        return self.constant(np.array(values, np.float32))

    def with_four_axes(self, x: Wire) -> Wire:
        return self.op("Unsqueeze", x, list(range(x.rank, 4))) if x.rank < 4 else x

    def moments(self, x: Wire, axes: Sequence[int]) -> tuple[Wire, Wire]:
        """The centred values, and their variance."""
        centred = x - self.reduce("ReduceMean", x, axes)
        return centred, self.reduce("ReduceMean", centred * centred, axes)

    def by_batch(self, x: Wire, rank: int, weight: Tensor, bias: Tensor, eps: float) -> Wire:
        """Batch normalisation by the batch's own statistics."""
        centred, variance = self.moments(x, [0, *range(2, rank)])
        shape = (-1, *[1] * (rank - 2))
        factors, shifts = self.weights(weight=weight.reshape(shape), bias=bias.reshape(shape))
        return centred / self.op("Sqrt", variance + eps) * factors + shifts

    def absorbed_into_bias(self) -> tuple[Tensor | None, Tensor | None]:
        """For a weight and perhaps a bias: each output's factor, if any, and its bias."""
        bias = self.blobs[1] if len(self.blobs) > 1 else None
        if self.absorbed is None:
            return None, bias
        factor, shift = self.absorbed
        return factor.float(), (shift if bias is None else bias * factor + shift).float()
