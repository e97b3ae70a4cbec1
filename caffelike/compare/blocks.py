"""Both nets' weights in common terms.

A block is a convolution or inner product, a BatchNorm and a Scale in a row, or any part of that.
The two nets may split such a row differently, and `converted` folds one form into the other.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from caffelike.compare.trace import Call, Trace, Weight
from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Step, Value
from caffelike.layers.activations import PReLU
from caffelike.layers.base import Blob

# In the order in which they act. A PReLU's "slope" is a block of its own.
_ROW = ("weight", "bias", "mean", "variance", "count", "scale", "shift")
_BY_CHANNEL = {
    "weight": "scale",
    "bias": "shift",
    **dict.fromkeys(("mean", "mean_sum", "running_mean"), "mean"),
    **dict.fromkeys(("variance", "variance_sum", "running_var"), "variance"),
    "count": "count",
}
_ARITHMETIC = {"mul": "scale", "add": "shift", "sub": "mean", "div": "variance"}
_RESHAPING = re.compile("view|reshape|flatten|contiguous|clone|permute|squeeze|identity|dropout")
_LANDMARKS = ("pool", "sigmoid", "softmax", "tanh")

Values = dict[str, Tensor]
Node = Value | Call


@dataclass(eq=False)
class Slot:
    """One array of weights. `tensor` has the outputs first, as Caffe's usually do."""

    name: str
    tensor: Tensor
    # The parameter or buffer of which `tensor` is a view. None if it is computed.
    stored: Tensor | None
    place: str

    def gradient(self) -> Tensor | None:
        if self.stored is None or (gradient := self.stored.grad) is None:
            return None
        offset = self.tensor.storage_offset() - self.stored.storage_offset()
        return gradient.as_strided(self.tensor.shape, self.tensor.stride(), offset).cpu()


@dataclass(eq=False)
class CaffeSlot(Slot):
    stored: Tensor
    step: Step
    blob: Blob


S = TypeVar("S", bound=Slot)


@dataclass(eq=False)
class Block(Generic[S]):
    # The nearest blocks with a "weight" that it reads, in the order of the bottoms.
    parents: list["Block[S]"]
    slots: dict[str, S] = field(default_factory=dict)
    eps: float | None = None
    # The share of a running mean that each batch replaces.
    momentum: float | None = None
    # Whether it normalises by the batch's own statistics.
    by_batch: bool = False
    # These tell branches of one shape apart: the stride and dilation, and the landmarks between
    # it and the blocks before and after.
    geometry: tuple[object, ...] = ()
    before: frozenset[str] = frozenset()
    after: frozenset[str] = frozenset()
    is_transposed: bool = False
    # The port's calls that use the slots.
    calls: list[Call] = field(default_factory=list)

    @property
    def mixes(self) -> bool:
        return "weight" in self.slots

    @property
    def first(self) -> S:
        return next(iter(self.slots.values()))

    def read(self) -> Values:
        values = {role: slot.tensor.to("cpu", torch.float32) for role, slot in self.slots.items()}
        if (count := values.pop("count", None)) is not None:
            share = torch.where(count == 0, 0, 1 / count)
            values |= {role: values[role] * share for role in ("mean", "variance")}
        return {role: x if role == "weight" else x.flatten() for role, x in values.items()}

    def write(self, values: Values) -> None:
        for role, slot in self.slots.items():
            fill(slot.tensor, torch.ones(()) if role == "count" else values[role])


def fill(tensor: Tensor, values: Tensor) -> None:
    """With as many values in any shape, or with one. Others do not fit, and change nothing."""
    if values.numel() in (1, tensor.numel()):
        tensor.copy_(values.reshape(tensor.shape if values.numel() > 1 else ()))


def converted(source: Block[Any], target: Block[Any]) -> tuple[Values, list[str]]:
    """The weights with which `target` computes what `source` does, and what has no place in it."""
    values, roles = source.read(), target.slots.keys()
    zero, one = torch.zeros(()), torch.ones(())
    if source.by_batch and "mean" not in roles:
        values = {role: x for role, x in values.items() if role not in ("mean", "variance")}
    if "mean" in values and "mean" not in roles and not {"weight", "scale"}.isdisjoint(roles):
        variance = values.pop("variance", one) + (source.eps or 0)
        scale = values.get("scale", one) * variance.rsqrt()
        values |= {"scale": scale, "shift": values.get("shift", zero) - values.pop("mean") * scale}
    if "weight" in values and "mean" not in values and "scale" not in roles:
        if "scale" in values and (weight := _scaled(values, source.is_transposed)) is not None:
            values["weight"], scale = weight, values.pop("scale")
            values |= {"bias": values["bias"] * scale} if "bias" in values else {}
        if "shift" in values and "shift" not in roles and "bias" in roles:
            values["bias"] = values.get("bias", zero) + values.pop("shift")
    if "bias" in values and "bias" not in roles:
        if "mean" in values and "mean" in roles:
            values["mean"] = values["mean"] - values.pop("bias")
        elif "shift" in roles and "mean" not in values:
            moved = values.pop("bias") * values.get("scale", one)
            values["shift"] = values.get("shift", zero) + moved
    neutral = {"scale": one, "variance": one - (target.eps or 0)}
    result = {role: values.get(role, neutral.get(role, zero)) for role in roles if role != "count"}
    lost = [r for r, x in values.items() if r not in roles and (x != neutral.get(r, zero)).any()]
    return result, lost


def _scaled(values: Values, is_transposed: bool) -> Tensor | None:
    weight, scale = values["weight"], values["scale"]
    if not is_transposed:
        return weight * scale.view(-1, *[1] * (weight.ndim - 1))
    groups, rest = divmod(len(scale), weight.shape[1])
    if rest or len(weight) % groups:
        return None
    grouped = weight.reshape(groups, -1, weight.shape[1], weight[0, 0].numel())
    return (grouped * scale.view(groups, 1, -1, 1)).view(weight.shape)


class Blocks(Generic[S]):
    """A net's blocks in the order of execution. A node is one of its values or calls."""

    def __init__(self) -> None:
        self.all: list[Block[S]] = []
        self.parents: dict[Node, list[Block[S]]] = {}
        self._passed: dict[Node, frozenset[str]] = {}
        # The nodes that are a block's result, with the number of slots that it then had.
        self._ends: dict[Node, tuple[Block[S], int]] = {}

    def ending_in(self, node: Node) -> Block[S] | None:
        block, count = self._ends.get(node, (None, 0))
        return block if block and len(block.slots) == count else None

    def add(
        self,
        kind: str,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        slots: dict[str, S],
        reshapes: bool,
    ) -> Block[S] | None:
        """Return the block that the `slots` went into."""
        parents = list(dict.fromkeys(block for node in inputs for block in self.parents[node]))
        block = self.ending_in(inputs[0]) if len(inputs) == 1 or (inputs and reshapes) else None
        landmarks = frozenset(word for word in _LANDMARKS if word in kind.lower())
        passed = landmarks.union(*(self._passed[node] for node in inputs))
        if len(parents) == 1:
            parents[0].after |= landmarks
        if slots:
            if not (block and _goes_on(block.slots, slots)):
                self.all.append(block := Block(parents, before=passed))
            if list(block.slots) == ["weight"] and list(slots) == ["shift"]:
                slots = {"bias": slots["shift"]}
            block.slots |= slots
            parents, passed = ([block], frozenset()) if block.mixes else (parents, passed)
        for node in outputs:
            self.parents[node], self._passed[node] = parents, passed
            if block and (slots or reshapes):
                self._ends[node] = block, len(block.slots)
        return block if slots else None


def blocks_of_steps(steps: Sequence[Step]) -> Blocks[CaffeSlot]:
    blocks = Blocks[CaffeSlot]()
    for step in steps:
        reshapes = step.layer.shares_memory or kind_of(step.spec).drops
        slots = _slots_of_step(step)
        if block := blocks.add(step.spec.type, step.bottoms, step.tops, slots, reshapes):
            if "variance" in slots:
                block.eps, block.by_batch = getattr(step.module, "eps", None), step.module.training
                block.momentum = 1 - getattr(step.module, "decay", 1)
            if "weight" in slots:
                block.is_transposed = getattr(step.layer, "transposed", False)
                block.geometry = _geometry(vars(step.layer))
    return blocks


def blocks_of_trace(trace: Trace) -> Blocks[Slot]:
    blocks = Blocks[Slot]()
    for call in trace.calls:
        reshapes = bool(_RESHAPING.search(call.name))
        before = blocks.ending_in(call.inputs[0]) if call.inputs else None
        slots = dict(_slots_of_call(call, before.slots if before else {}))
        if block := blocks.add(call.name, call.inputs, [call], slots, reshapes):
            block.calls.append(call)
            if call.name == "batch_norm":
                block.eps, block.momentum = call.settings.get("eps"), call.settings.get("momentum")
                block.by_batch = bool(call.settings.get("training"))
            if call.mixes:
                block.is_transposed = call.name == "conv_transpose"
                block.geometry = _geometry(call.settings)
    return blocks


def _goes_on(row: Collection[str], roles: Collection[str]) -> bool:
    if not {*row, *roles} <= set(_ROW) or not set(row).isdisjoint(roles):
        return False
    # The order is otherwise free, since a frozen BatchNorm uses its mean last.
    return "weight" not in roles and "shift" not in row


def _geometry(settings: dict[str, Any]) -> tuple[object, ...]:
    sizes = (settings.get(name, 1) for name in ("stride", "dilation"))
    return tuple(set(size) if isinstance(size, Sequence) else {size} for size in sizes)


def _slots_of_step(step: Step) -> dict[str, CaffeSlot]:
    """Empty for a layer that is no part of a block, such as an LSTM."""
    layer, names = step.layer, [blob.name for blob in step.layer.declared]
    if isinstance(layer, PReLU):
        roles = ["slope"]
    elif hasattr(layer.param, "num_output") and set(names) <= {"weight", "bias"}:
        roles = names
    elif step.bottoms and set(names) <= _BY_CHANNEL.keys() and _by_channel(step.blobs()):
        roles = [_BY_CHANNEL[name] for name in names]
    else:
        return {}
    slots = {}
    for role, blob, tensor in zip(roles, layer.declared, step.blobs(), strict=True):
        turns = role == "weight" and getattr(layer.param, "transpose", False)
        view = tensor.detach().T if turns else tensor.detach()
        slots[role] = CaffeSlot(step.name, view, step.parameter(blob), step.place, step, blob)
    return slots


def _by_channel(tensors: Sequence[Tensor]) -> bool:
    return all(x.squeeze().ndim <= 1 for x in tensors)


def _slots_of_call(call: Call, row: dict[str, Slot]) -> Iterator[tuple[str, Slot]]:
    def slot(weight: Weight, tensor: Tensor) -> Slot:
        name, stored = next(iter(weight.sources.items()))
        return Slot(name, tensor, stored if weight.is_view else None, call.place)

    weights = call.weights
    if call.mixes and (matrix := weights["weight"]).tensor.ndim > 1:
        turns = call.name in ("addmm", "matmul", "mm")
        yield "weight", slot(matrix, matrix.tensor.mT if turns else matrix.tensor)
        if "bias" in weights:
            yield "bias", slot(weights["bias"], weights["bias"].tensor)
        return
    # These go by the stored tensors, since a BatchNorm may be written out as arithmetic.
    claimed = {id(slot.stored) for slot in row.values()}
    for key, weight in weights.items():
        for name, stored in weight.sources.items():
            if role := _role(call, key, name.rpartition(".")[2], stored):
                if id(stored) not in claimed and _by_channel([stored]):
                    yield role, Slot(name, stored.detach(), stored, call.place)
                claimed.add(id(stored))


def _role(call: Call, key: str, name: str, stored: Tensor) -> str | None:
    if call.name == "prelu":
        return "slope"
    is_single = stored.numel() == 1
    if call.name == "batch_norm":
        is_count = is_single and len(call.weights[key].sources) > 1 and "count" in name
        return "count" if is_count else _BY_CHANNEL.get(key)
    role = _ARITHMETIC.get(call.name.removeprefix("r"))
    if call.name == "addcmul":
        role = "shift" if key == "0" else "scale"
    if role is None or (is_single and not stored.requires_grad):
        return None
    return "variance" if "var" in name else "mean" if "mean" in name else role
