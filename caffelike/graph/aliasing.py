"""Caffe's results where an in-place layer changes what another layer reads.

Caffe's layers read a buffer as it is at that moment. So writing over it can change a sibling's
input, if the two blobs share memory, and can change an earlier layer's gradient. Nets were tuned
under that, so we match it. `find_overwrites` marks such places in the graph, and an `Aliasing` runs
them. In a net without any, no code of this module runs during a pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from caffelike.errors import require
from caffelike.graph.model import Graph, Overwrites, StaleReads, Step, Value
from caffelike.layers.base import Content, SavedTensors
from caffelike.layers.shaping import Flatten


def find_overwrites(graph: Graph) -> Overwrites:
    found = Overwrites()
    _find_changed_inputs(graph, found)
    _find_changed_gradients(graph, found)
    _find_lost_gradients(graph, found)
    return found


def _find_changed_inputs(graph: Graph, found: Overwrites) -> None:
    """Only layers whose tops share memory, such as Split and Flatten, make this possible."""
    unread: dict[object, set[Value]] = defaultdict(set)
    names: dict[object, set[str]] = defaultdict(set)
    for step in graph.steps:
        for bottom in step.bottoms:
            unread[bottom.buffer].discard(bottom)
        for index, top in enumerate(step.tops):
            if step.is_in_place(index) and len(names[top.buffer]) > 1:
                found.buffers.add(top.buffer)
                if Content.EVERY_VALUE not in step.layer.in_place_keeps:
                    found.inputs |= dict.fromkeys(unread[top.buffer], step)
            unread[top.buffer].add(top)
            names[top.buffer].add(top.name)


def _find_changed_gradients(graph: Graph, found: Overwrites) -> None:
    # Going backwards: for each buffer, the nearest step that spoils each trait.
    spoilers: dict[tuple[object, Content | None], Step] = {}

    def spoiler(value: Value, trait: Content | None) -> Step | None:
        return spoilers.get((value.buffer, trait))

    for step in reversed(graph.steps):
        branches = step.layer.shares_memory and len(step.tops) > 1
        if branches and (writer := spoiler(step.tops[0], Content.EVERY_VALUE)):
            # Gradients now also arrive where the writer lets none through.
            spoilers |= {(step.tops[0].buffer, trait): writer for trait in Content}
        of_top = spoiler(step.tops[0], step.layer.reads.top) if step.tops else None
        for index, top in enumerate(step.tops):
            if step.is_in_place(index):
                for trait in set(Content) - step.layer.in_place_keeps:
                    spoilers[top.buffer, trait] = step
        of_bottoms = {}
        for index, bottom in enumerate(step.bottoms):
            # Unless the step runs in place, a writer of its bottom is on another branch.
            read = step.layer.reads.bottom(index)
            read = Content.EVERY_VALUE if read and not step.is_in_place(index) else read
            if writer := spoiler(bottom, read):
                of_bottoms[index] = writer
        if writer := of_top or next(iter(of_bottoms.values()), None):
            found.gradients[step] = StaleReads(list(of_bottoms), bool(of_top), writer)
            found.buffers.update(value.buffer for value in [*step.bottoms, *step.tops[:1]])


def _find_lost_gradients(graph: Graph, found: Overwrites) -> None:
    """Flatten swaps its bottom's gradient memory for its own, so a layer that lent it gets none."""
    lenders: dict[str, Step] = {}
    for step in graph.steps:
        if isinstance(step.layer, Flatten) and (lender := lenders.get(step.bottoms[0].name)):
            found.gradients[lender] = StaleReads([], top=False, writer=step, lost=True)
        if step.layer.lends_gradient:
            lenders[step.tops[0].name] = step


class Aliasing:
    """What Caffe's overwritten buffers hold during one pass."""

    def __init__(self, overwrites: Overwrites) -> None:
        self._overwrites = overwrites
        self._contents: dict[object, Tensor] = {}

    def content(self, value: Value, tensor: Tensor) -> Tensor:
        """The buffer of `value` as it is now. Gradients still go to `tensor`, as in Caffe."""
        content = self._contents.get(value.buffer)
        if content is None:
            return tensor
        substitute = tensor.clone()
        substitute.detach().copy_(content.reshape(tensor.shape))
        return substitute

    def read(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        return [
            self.content(value, tensor) if value in self._overwrites.inputs else tensor
            for value, tensor in zip(step.bottoms, bottoms, strict=True)
        ]

    def write(self, step: Step, tops: Sequence[Tensor]) -> None:
        for index, (value, tensor) in enumerate(zip(step.tops, tops, strict=True)):
            if value.buffer in self._overwrites.buffers and step.is_in_place(index):
                self._contents[value.buffer] = tensor.detach()

    def run(self, step: Step, bottoms: Sequence[Tensor]) -> list[Tensor]:
        bottoms = self.read(step, bottoms)
        stale = None if step.is_edited else self._overwrites.gradients.get(step)
        if stale and stale.lost:
            tops = [top.detach() for top in step.run(bottoms)]
        elif stale and step.layer.replayable and torch.is_grad_enabled():
            tops = list(
                _StaleBackward.apply(step, stale, self._contents, *bottoms, *step.learners())
            )
        else:
            tops = step.run(bottoms)
        self.write(step, tops)
        return tops


class _StaleBackward(torch.autograd.Function):
    """A layer whose backward pass looks at the buffers as the whole forward pass left them."""

    @staticmethod
    def forward(
        ctx: Any, step: Step, stale: StaleReads, contents: dict[object, Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        tops = step.run(inputs[: len(step.bottoms)])
        ctx.step, ctx.stale, ctx.contents = step, stale, contents
        ctx.parameters = list(step.module.parameters())
        ctx.save_for_backward(tops[0], *inputs)
        return tuple(tops)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        step, (top, *inputs) = ctx.step, ctx.saved_tensors
        spoiled = f"{step.place}: an in-place layer changes its gradient in Caffe"
        require(not torch.is_grad_enabled(), f"{spoiled}, so create_graph is not possible")
        require(
            list(map(id, ctx.parameters)) == list(map(id, step.module.parameters())),
            f"{spoiled}, so it must keep its parameters until the backward pass, "
            "which under functional_call it does not",
        )
        bottoms, learners = inputs[: len(step.bottoms)], inputs[len(step.bottoms) :]

        def now(value: Value, tensor: Tensor) -> Tensor:
            content: Tensor = ctx.contents.get(value.buffer, tensor)
            return content.reshape(tensor.shape)

        for index in ctx.stale.bottoms:
            bottoms[index] = now(step.bottoms[index], bottoms[index])
        top = now(step.tops[0], top) if ctx.stale.top else top
        saved = SavedTensors(bottoms, top, gradients, inputs[0], step.module)
        return None, None, None, *(step.layer.backward(saved) or _replay(step, saved, learners))


def _replay(step: Step, saved: SavedTensors, learners: Sequence[Tensor]) -> Sequence[Tensor | None]:
    leaves = [bottom.detach().requires_grad_() for bottom in saved.bottoms]
    with torch.enable_grad():
        tops = step.run(leaves)
        total = sum((top * of).sum() for top, of in zip(tops, saved.gradients, strict=True))
    if not (isinstance(total, Tensor) and total.requires_grad):
        return [None] * (len(leaves) + len(learners))
    return torch.autograd.grad(total, [*leaves, *learners], allow_unused=True)
