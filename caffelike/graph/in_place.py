"""Nets in which an in-place layer changes what another layer reads.

Caffe's layers read a buffer as it is at that moment, so overwriting it can change a sibling's
input, or an earlier layer's gradient. Our values are never overwritten, so such nets are refused
rather than trained differently.
"""

from collections import defaultdict

from caffelike.errors import InputError
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.base import Trait


def refuse_overwritten_inputs(graph: Graph) -> None:
    """Only layers whose tops share memory, such as Split, make this possible."""
    overwritten_by: dict[Value, Step] = {}
    live: dict[object, list[Value]] = defaultdict(list)
    for step in graph.steps:
        _refuse_any(step.bottoms, overwritten_by, f"the input of layer {step.name!r}")
        for index, top in enumerate(step.tops):
            if step.is_in_place(index):
                overwritten_by |= dict.fromkeys(live.pop(top.buffer, []), step)
            live[top.buffer].append(top)
    _refuse_any(graph.outputs, overwritten_by, "an output of the net")


def _refuse_any(values: list[Value], overwritten_by: dict[Value, Step], effect: str) -> None:
    for value in values:
        if value in overwritten_by:
            raise _refusal(overwritten_by[value], f"{value.name!r}, {effect}")


def refuse_altered_gradients(graph: Graph) -> None:
    # Going backwards: for each buffer, the nearest step that spoils each trait.
    spoilers: dict[tuple[object, Trait], Step] = {}
    for step in reversed(graph.steps):
        of_bottoms, of_tops = step.layer.backward_reads() if step.runs_backward else (None, None)
        _refuse_spoiled(step, step.tops, of_tops, spoilers)
        for index, top in enumerate(step.tops):
            if step.is_in_place(index):
                for trait in set(Trait) - step.layer.in_place_keeps():
                    spoilers[top.buffer, trait] = step
        _refuse_spoiled(step, step.bottoms, of_bottoms, spoilers)


def _refuse_spoiled(
    step: Step, values: list[Value], trait: Trait | None, spoilers: dict[tuple[object, Trait], Step]
) -> None:
    for value in values:
        if trait is not None and (value.buffer, trait) in spoilers:
            effect = f"the gradient of layer {step.name!r} ({step.spec.type})"
            raise _refusal(spoilers[value.buffer, trait], effect)


def _refusal(writer: Step, effect: str) -> InputError:
    return InputError(
        f"{writer.place}: in Caffe, running this {writer.spec.type} in place changes {effect}; "
        f"that is not supported yet, so give top {writer.tops[0].name!r} a name of its own"
    )
