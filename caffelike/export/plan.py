"""A graph as plain data flow, without the Splits and shared memory that only Caffe has."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TypeVar

from caffelike.formats.kinds import kind_of
from caffelike.graph.model import Graph, Step, Value
from caffelike.layers.base import Content, Layer
from caffelike.net.fusions import is_affine_pair


@dataclass(eq=False)
class Operation:
    step: Step
    bottoms: list[Value]
    tops: list[Value]
    # The steps after it that it does as well. The tops are then the last one's.
    absorbed: list[Step] = field(default_factory=list)
    # Not the step itself, but what it left in shared memory: bottom 0 in the shape of bottom 1.
    rereads: bool = False


@dataclass
class Plan:
    graph: Graph
    inputs: list[Value]
    operations: list[Operation]
    outputs: dict[str, Value]
    # What counts towards the loss, by the name under which it is an output, if it is one.
    losses: list[tuple[str | None, Value, float]]

    @property
    def steps(self) -> list[Step]:
        return [operation.step for operation in self.operations if not operation.rereads]


Absorbs = Callable[[Operation, Step], bool]
_Node = TypeVar("_Node")


def make_plan(
    graph: Graph, feeds: Sequence[Step], outputs: Sequence[str], absorbs: Absorbs
) -> Plan:
    """The tops of `feeds` are the inputs. `absorbs` says which neighbours make one operation."""
    flow = _Flow()
    for step in graph.steps:
        if step not in feeds:
            flow.add(step, absorbs, outputs)
        flow.note_writes(step)
    last = {top.name: top for step in graph.steps for top in step.tops}
    results = {name: flow.read(last[name]) for name in outputs}
    losses = [
        (top.name if top in graph.outputs else None, flow.aliases.get(top, top), top.loss_weight)
        for step in graph.steps
        for top in step.tops
        if top.loss_weight
    ]
    return Plan(graph, [top for step in feeds for top in step.tops], flow.done, results, losses)


class _Flow:
    def __init__(self) -> None:
        self.done: list[Operation] = []
        self.aliases: dict[Value, Value] = {}
        self._sharing: dict[object, list[Value]] = {}
        # Values whose memory a later layer has run in place on, with that layer and its top.
        self._overwritten: dict[Value, tuple[Step, Value]] = {}

    def read(self, value: Value) -> Value:
        source = self.aliases.get(value, value)
        if value not in self._overwritten:
            return source
        writer, content = self._overwritten[value]
        reread = replace(value)
        self.done.append(Operation(writer, [content, source], [reread], rereads=True))
        return reread

    def add(self, step: Step, absorbs: Absorbs, outputs: Sequence[str]) -> None:
        bottoms = [self.read(value) for value in step.bottoms]
        if kind_of(step.spec).is_split:
            self.aliases |= dict.fromkeys(step.tops, bottoms[0])
        elif self._follows_alone(step, outputs) and absorbs(self.done[-1], step):
            self.done[-1].absorbed.append(step)
            self.done[-1].tops = step.tops
        elif not kind_of(step.spec).discards:
            self.done.append(Operation(step, bottoms, step.tops))

    def _follows_alone(self, step: Step, outputs: Sequence[str]) -> bool:
        """Whether its one bottom is the last operation's one top, which nothing else needs."""
        return (
            len(step.bottoms) == 1
            and [operation.tops for operation in self.done[-1:]] == [step.bottoms]
            and (step.is_in_place(0) or step.bottoms[0].name not in outputs)
            and all(step.spec.propagate_down)
        )

    def note_writes(self, step: Step) -> None:
        for index, top in enumerate(step.tops):
            sharing = self._sharing.setdefault(top.buffer, [])
            if step.is_in_place(index) and Content.EVERY_VALUE not in step.layer.in_place_keeps:
                self._overwritten |= dict.fromkeys(sharing, (step, top))
            sharing.append(top)


def is_affine_part(operation: Operation, step: Step) -> bool:
    return not operation.absorbed and is_affine_pair(operation.step, step)


def measures_batches(layer: Layer) -> bool:
    """Whether it is a BatchNorm that, as it stands, takes its statistics from each batch."""
    return layer.has_statistics and layer.in_train_phase


def unsplit(value: Value, steps: Sequence[Step]) -> Value:
    """The blob from which Splits have made this one."""
    splits = (step for step in steps if value in step.tops and kind_of(step.spec).is_split)
    return next((unsplit(step.bottoms[0], steps) for step in splits), value)


def leading_to(
    nodes: Sequence[_Node],
    results: Iterable[object],
    reads: Callable[[_Node], Iterable[object]] = attrgetter("bottoms"),
    writes: Callable[[_Node], Iterable[object]] = attrgetter("tops"),
) -> list[_Node]:
    """The steps, statements or ONNX nodes that the `results` depend on, in their order."""
    needed, kept = set(results), []
    for node in reversed(nodes):
        if needed.intersection(writes(node)):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]
