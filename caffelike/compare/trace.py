"""One pass of a port: the calls that it made, with their results and their weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

# The calls that mix channels with a weight, by their names less "1d", "2d" or "3d".
MIXING = {"conv", "conv_transpose", "linear", "addmm", "matmul", "mm", "embedding"}


@dataclass(eq=False)
class Weight:
    """A tensor that does not depend on the input, as a call sees it."""

    tensor: Tensor
    # The parameters and buffers that it is made of, by name.
    sources: dict[str, Tensor]
    # Whether it is its one source's own memory, so that it can be written.
    is_view: bool = True


@dataclass(eq=False, repr=False)
class Call:
    """A function of torch's or a node of ONNX's, in torch's words, with one of its results."""

    name: str
    inputs: list["Call"]
    # A copy on the CPU, through which gradients can flow back.
    output: Tensor
    # These two go by the names of the arguments, where those are known.
    weights: dict[str, Weight] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    place: str = ""

    @property
    def mixes(self) -> bool:
        return self.name in MIXING and "weight" in self.weights

    @property
    def drops(self) -> bool:
        return "dropout" in self.name and bool(self.settings.get("training", True))


# What a call is to give in place of its own result.
Edit = Callable[[Call], Tensor]
# By the position of the call in the pass.
Edits = Mapping[int, Edit]


def skipped(call: Call) -> Tensor:
    """The edit that removes a call."""
    call.settings["training"] = False
    return call.inputs[0].output


@dataclass
class Trace:
    calls: list[Call] = field(default_factory=list)
    returned: list[Call] = field(default_factory=list)
    # What ended the pass early. A mistake often shows only as a shape that a later layer refuses.
    error: Exception | None = None
    # What a module returned, for its loss.
    result: Any = None
    # Whether the port got transposed images, and its tensors have been transposed back.
    is_transposed: bool = False


Tracer = Callable[[Sequence[Tensor], Edits], Trace]


class Port(Protocol):
    input_names: list[str]

    def trace(self, inputs: Sequence[Tensor], edits: Edits) -> Trace:
        """One pass."""


def leaves(tree: Any) -> Iterator[Any]:
    """What nested tuples, lists, dicts and dataclasses hold."""
    if isinstance(tree, dict):
        yield from leaves(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item)
    elif hasattr(tree, "__dataclass_fields__") and not isinstance(tree, type):
        yield from leaves(vars(tree))
    else:
        yield tree
