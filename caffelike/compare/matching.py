"""Which of the port's blocks is which of Caffe's, and copying the weights between them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from caffelike.compare.blocks import (
    Block,
    Blocks,
    CaffeSlot,
    Slot,
    blocks_of_steps,
    blocks_of_trace,
    converted,
)
from caffelike.compare.trace import Trace
from caffelike.errors import require
from caffelike.graph.model import Step

# How many layers ahead two branches of one shape are told apart.
_DEPTH = 4


@dataclass(frozen=True)
class Pair:
    caffe: Block[CaffeSlot]
    port: Block[Slot]

    @property
    def fits(self) -> bool:
        """A convolution may stand for an inner product."""
        ours, theirs = self.caffe.first.tensor.shape, self.port.first.tensor.shape
        is_bent = self.caffe.mixes and len(ours) == len(theirs) and ours != theirs
        return _size(self.caffe) == _size(self.port) and not is_bent


class Matching:
    """Blocks are paired by their shapes and their neighbours. The order of execution breaks ties.

    With `by_value`, the port already holds Caffe's weights, and they help.
    """

    def __init__(self, steps: Sequence[Step], trace: Trace, *, by_value: bool = False) -> None:
        self.caffe, self.port = blocks_of_steps(steps), blocks_of_trace(trace)
        self._by_value = by_value
        self._outlooks = _outlooks(self.caffe) | _outlooks(self.port)
        self._positions = _positions(self.caffe) | _positions(self.port)
        self.partners: dict[Block[CaffeSlot], Block[Slot]] = {}
        used = {
            id(x): x
            for call in trace.calls
            for w in call.weights.values()
            for x in w.sources.values()
        }
        in_blocks = {id(slot.stored) for block in self.port.all for slot in block.slots.values()}
        # Those of calls that we do not know, such as einsum.
        self._spare_shapes = {x.shape for key, x in used.items() if key not in in_blocks}
        free = list(self.port.all)
        # The sure pairs come first, lest a layer that the port lacks take another's partner.
        for is_sure, block in product((True, False), self.caffe.all):
            alike = [other for other in free if other.mixes == block.mixes]
            if block not in self.partners and (partner := self._choose(block, alike, is_sure)):
                self.partners[block] = partner
                free.remove(partner)
        self.pairs = [Pair(x, self.partners[x]) for x in self.caffe.all if x in self.partners]
        self.loose = list(self._pair_loose(steps, used))
        known = {slot.step for block in self.caffe.all for slot in block.slots.values()}
        others = (step for step in steps if step.layer.declared and step not in known)
        # Those for whose weights we cannot tell the port's layout.
        self.unsure_layers = {step.name for step in (*others, *(x[0] for x in self.loose))}

    def _choose(
        self, block: Block[CaffeSlot], free: list[Block[Slot]], is_sure: bool
    ) -> Block[Slot] | None:
        parents = self.partners_of(block.parents)

        def kinship(other: Block[Slot]) -> float:
            either = parents.union(other.parents)
            return len(parents.intersection(other.parents)) / len(either) if either else 1

        def likeness(other: Block[Slot]) -> tuple[object, ...]:
            outlooks = zip(self._outlooks[block], self._outlooks[other], strict=True)
            return (
                Pair(block, other).fits,
                self._by_value and holds_the_same(Pair(block, other)),
                sum(ours == theirs for ours, theirs in outlooks),
                block.geometry == other.geometry,
                (block.before == other.before) + (block.after == other.after),
                _letters(other.first.name.rpartition(".")[0]).endswith(_letters(block.first.name)),
                self._positions.get(block) == self._positions.get(other),
            )

        alike = [other for other in free if _size(other) == _size(block)]
        nearest = max(map(kinship, alike), default=0)
        is_spare = block.first.tensor.shape in self._spare_shapes
        if nearest < 1 and (is_sure or is_spare or not block.mixes):
            return None
        if not nearest and (misfits := [other for other in free if kinship(other) == 1]):
            return max(misfits, key=likeness)
        return max((x for x in alike if kinship(x) == nearest), key=likeness, default=None)

    def partners_of(self, parents: Sequence[Block[CaffeSlot]]) -> set[Block[Slot]]:
        """A block without a partner is passed over."""
        found, waiting, seen = set(), list(parents), set(parents)
        while waiting:
            if (block := waiting.pop()) in self.partners:
                found.add(self.partners[block])
            else:
                waiting += [parent for parent in block.parents if parent not in seen]
                seen.update(block.parents)
        return found

    def _pair_loose(
        self, steps: Sequence[Step], used: dict[int, Tensor]
    ) -> Iterator[tuple[Step, Tensor, Tensor]]:
        """The blobs that are in no pair of blocks go by order and shape alone."""
        paired = {slot.step for pair in self.pairs for slot in pair.caffe.slots.values()}
        taken = {id(slot.stored) for pair in self.pairs for slot in pair.port.slots.values()}
        free = {key: tensor for key, tensor in used.items() if key not in taken}
        for step in steps:
            for blob in [] if step in paired else map(step.parameter, step.layer.declared):
                shape = blob.squeeze().shape
                key = next((key for key, x in free.items() if x.squeeze().shape == shape), None)
                if key is None:
                    break
                yield step, blob, free.pop(key)

    def copy(self, *, to_caffe: bool) -> list[Tensor | None]:
        """Return the parameters and buffers that were filled."""
        filled: list[Tensor | None] = []
        for pair in self.pairs:
            source: Block[Any] = pair.port if to_caffe else pair.caffe
            target: Block[Any] = pair.caffe if to_caffe else pair.port
            for slot in target.slots.values():
                require(
                    slot.stored is not None,
                    f"{slot.place}: its weights are computed from others, so Caffe's cannot be "
                    "copied in; convert them yourself, and give the result as --state",
                )
                filled.append(slot.stored)
            if pair.fits:
                target.write(converted(source, target)[0])
        for _, *tensors in self.loose:
            given, taking = tensors[::-1] if to_caffe else tensors
            taking.detach().copy_(given.detach().reshape(taking.shape))
            filled.append(taking)
        return filled

    def slots(self) -> Iterator[tuple[CaffeSlot, Slot]]:
        """Caffe's and the port's, for the arrays that both nets have and may learn."""
        for pair in self.pairs:
            for role in ("weight", "bias", "scale", "shift", "slope"):
                if role in pair.caffe.slots and role in pair.port.slots:
                    yield pair.caffe.slots[role], pair.port.slots[role]

    def block_of(self, step: Step) -> Block[CaffeSlot] | None:
        holders = (x for x in self.caffe.all if any(s.step is step for s in x.slots.values()))
        return next(holders, None)


def is_close(found: Tensor, expected: Tensor) -> bool:
    """For weights, in whatever shapes."""
    if expected.numel() not in (1, found.numel()):
        return False
    least = 1e-6 * float(expected.abs().max())
    return torch.allclose(found.flatten(), expected.flatten(), rtol=1e-4, atol=least)


def holds_the_same(pair: Pair) -> bool:
    if not pair.fits:
        return False
    role, found = next(iter(pair.port.read().items()))
    return is_close(found, converted(pair.caffe, pair.port)[0][role])


def _size(block: Block[Any]) -> tuple[object, ...]:
    tensor = block.first.tensor
    if block.mixes:
        return len(tensor), tensor.numel()
    return ("slope",) if "slope" in block.slots else ("norm", tensor.numel())


def _outlooks(blocks: Blocks[Any]) -> dict[Block[Any], list[int]]:
    """For each depth, a hash of the shapes that follow a block."""
    children = defaultdict(list)
    for block in blocks.all:
        for parent in block.parents if block.mixes else []:
            children[parent].append(block)
    found = {block: [hash(_size(block))] for block in blocks.all}
    for depth in range(_DEPTH):
        for block, hashes in found.items():
            later = Counter(found[child][depth] for child in children[block])
            hashes.append(hash((hashes[0], frozenset(later.items()))))
    return found


def _positions(blocks: Blocks[Any]) -> dict[Block[Any], int]:
    """Where a branch lies among those that it first joins, as in a Concat."""
    positions: dict[Block[Any], int] = {}
    for parents in blocks.parents.values():
        for position, block in enumerate(parents if len(parents) > 1 else []):
            positions.setdefault(block, position)
    return positions


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
