"""Building the graph a layer at a time, with the lines that Caffe logs as it does so."""

import math
from collections import Counter
from collections.abc import Iterator

from caffelike import glog, hooks
from caffelike.errors import error_context, require
from caffelike.formats import prototxt
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.dialect import adapt_net
from caffelike.formats.kinds import kind_of
from caffelike.formats.recovery import FORK_SETTINGS
from caffelike.formats.schema import TRAIN, LayerParameter, NetParameter
from caffelike.glog import say
from caffelike.graph.aliasing import find_overwrites
from caffelike.graph.backward import force_backward, mark_backward
from caffelike.graph.dialects import spell_out, warn_of_changes
from caffelike.graph.loader import NetDefinition
from caffelike.graph.model import Graph, Step, Value
from caffelike.graph.parameters import ParameterTable
from caffelike.graph.rules import select_layers
from caffelike.graph.splits import insert_splits
from caffelike.layers.base import Layer, layer_class
from caffelike.randomness import fillers

# Caffe's own limits on a blob.
MOST_VALUES = 2**31 - 1
MOST_AXES = 32
_BYTES_PER_VALUE = 4


def build_graph(definition: NetDefinition) -> Graph:
    """Check a net and lay it out. No weights are allocated."""
    builder = Builder(definition)
    with error_context(definition.source):
        specs = insert_splits(builder.net.layer)
    for spec in specs:
        builder.add(spec)
    warn_of_changes(definition)
    return builder.finish()


def _named_inputs(net: NetParameter) -> Iterator[str]:
    """The files that its layers name, in any phase."""
    for layer in net.layer:
        for _, block in layer.ListFields():
            yield from (getattr(block, field, "") for field in ("source", "mean_file"))


class Builder:
    def __init__(self, definition: NetDefinition) -> None:
        self.definition = definition
        net, state, self.source, self.paths, *_ = definition
        self.paths.mention(_named_inputs(net))
        with error_context(self.source):
            self.net = select_layers(net, state)
            phase = "TRAIN" if state.phase == TRAIN else "TEST"
            require(self.net.layer, f"the net has no layers in phase {phase}")
            say("net.cpp:51", "Initializing net from parameters: ", prototxt.render(self.net))
            adapt_net(self.net)
            spell_out(self.net)
        self.steps: list[Step] = []
        self.table = ParameterTable(net.force_backward)
        self.names: set[str] = set()
        self.unread: dict[str, Value] = {}
        self.value_count = 0

    def add(self, spec: LayerParameter) -> None:
        with error_context(self.place(spec)):
            layer = self.create(spec)
            layer.connect()
            bottoms = [self.unread.pop(name) for name in spec.bottom]
            _log_wiring(layer)
            step = self.wire(layer, bottoms, self.shapes(layer, bottoms))
            self.value_count += sum(math.prod(top.shape) for top in step.tops)
            _log_set_up(step, self.value_count)
            self.table.add(step)

    def place(self, spec: LayerParameter) -> str:
        return f"{self.source}: layer {spec.name!r}"

    def create(self, spec: LayerParameter) -> Layer:
        """Check all that needs neither shapes nor data."""
        say("layer_factory.hpp:77", f"Creating layer {spec.name}")
        kind = kind_of(spec)
        if spec.name in self.definition.incomplete and not kind.is_input:
            # What reads the data, or only scores the net, does not change its predictions.
            is_aside = not spec.bottom or any(spec.loss_weight) or kind.is_loss
            require(is_aside, f"{FORK_SETTINGS}; give the prototxt of its net as well")
            glog.warn(f"{self.place(spec)}: {FORK_SETTINGS}; they are left out")
        layer = layer_class(spec)(spec, self.net.state.phase, self.paths)
        _check_counts(layer)
        layer.configure()
        for field in layer.ignored_fields():
            glog.warn(f"{self.place(spec)}: {field} has no effect, as in Caffe")
        return layer

    def shapes(self, layer: Layer, bottoms: list[Value]) -> list[Shape]:
        spec, given = layer.spec, [value.shape for value in bottoms]
        _declare_blobs(layer, given)
        shapes = layer.reshape(*given)
        for name, shape in zip(spec.top, shapes, strict=False):
            _check_size(f"top {name!r}", shape, 0 if bottoms or kind_of(spec).is_input else 1)
        check_in_place(layer)
        return shapes

    def wire(self, layer: Layer, bottoms: list[Value], shapes: list[Shape]) -> Step:
        spec = layer.spec
        step = Step(layer, bottoms, [], self.place(spec))
        if not self.net.force_backward:
            # Only an explicit `propagate_down: false` cuts: a caller may add a loss of their own.
            step.detached = tuple(at for at, flag in enumerate(spec.propagate_down) if not flag)
        self.steps.append(step)
        for index, shape in enumerate(shapes):
            # A loss without a top counts, but is never shown.
            name = spec.top[index] if spec.top else "(automatic)"
            default = float(kind_of(spec).is_loss and index == 0)
            weight = spec.loss_weight[index] if index < len(spec.loss_weight) else default
            buffer = bottoms[0].buffer if layer.shares_memory else (len(self.steps), index)
            step.tops.append(top := Value(name, shape, buffer, weight))
            if step.is_in_place(index):
                top.buffer = bottoms[index].buffer
            if spec.top:
                self.unread[name] = top
        for index, name in enumerate(spec.top):
            require(
                name not in self.names or step.is_in_place(index),
                f"top {name!r} is already taken; a layer may overwrite its bottom "
                "only if nothing else reads that blob as it was",
            )
            self.names.add(name)
        return step

    def finish(self) -> Graph:
        graph = Graph(
            definition=self.definition,
            name=self.net.name,
            is_train=self.net.state.phase == TRAIN,
            force_backward=self.net.force_backward,
            steps=self.steps,
            parameters=self.table.finish(),
            inputs=[top for s in self.steps if kind_of(s.spec).is_input for top in s.tops],
            outputs=[self.unread[name] for name in sorted(self.unread)],
            debug_info=self.net.debug_info,
        )
        for find in hooks.DIALECT_WARNINGS:
            found = find(list(self.net.layer), self.definition.dialects)
            graph.warnings += [f"{self.source}: {text}" for text in found]
        graph.overwrites = find_overwrites(graph)
        mark_backward(graph)
        for step, stale in graph.overwrites.gradients.items():
            if stale.lost and step.runs_backward:
                glog.warn(
                    f"{stale.writer.place}: as in Caffe, a Flatten after a {step.spec.type} lets "
                    f"no gradient reach layer {step.name!r}; a Reshape in its place would"
                )
        for name, count in Counter(step.name for step in self.steps if step.layer.declared).items():
            if count > 1:
                glog.warn(
                    f"{self.source}: {count} layers with weights are named {name!r}; they take a "
                    "model's weights in order, where Caffe loads all into the first"
                )
        _log_summary(graph)
        if graph.force_backward:
            force_backward(graph)
        return graph


def _check_counts(layer: Layer) -> None:
    spec = layer.spec
    counts = [
        ("bottom", len(spec.bottom), layer.bottom_count),
        ("top", len(spec.top) or int(kind_of(spec).is_loss), layer.top_count),
    ]
    for kind, count, (least, most) in counts:
        allowed = f"at least {least}" if most == math.inf else f"{least} to {most}"
        require(
            least <= count <= most,
            f"it has {count} {kind} blobs, but {spec.type} takes "
            f"{least if least == most else allowed}",
        )
    require(
        len(spec.propagate_down) in (0, len(spec.bottom)),
        "give one propagate_down for each bottom, or none",
    )
    require(
        len(spec.loss_weight) in (0, counts[1][1]), "give one loss_weight for each top, or none"
    )


def check_in_place(layer: Layer) -> None:
    for bottom, top in zip(layer.spec.bottom, layer.spec.top, strict=False):
        require(
            bottom != top or layer.runs_in_place,
            f"this {layer.spec.type} cannot run in place; give top {top!r} a name of its own",
        )


def check_blob_counts(layer: Layer) -> None:
    spec, count = layer.spec, len(layer.declared)
    require(len(spec.param) <= count, f"it has {len(spec.param)} param blocks for {count} blobs")
    require(len(spec.blobs) in (0, count), f"it has {len(spec.blobs)} inline blobs, not {count}")


def _declare_blobs(layer: Layer, shapes: list[Shape]) -> None:
    layer.declared = layer.declare(*shapes)
    check_blob_counts(layer)
    for blob in layer.declared:
        _check_size(f"its {blob.name}", blob.shape)
        if not layer.spec.blobs:
            with error_context(blob.filler_field):
                fillers.check(blob.filler, blob.shape)


def _check_size(what: str, shape: Shape, least: int = 1) -> None:
    require(len(shape) <= MOST_AXES, f"{what} has more than {MOST_AXES} axes")
    require(
        min(shape, default=1) >= least, f"{what} is {describe(shape)}; each dim must be positive"
    )
    require(
        math.prod(shape) <= MOST_VALUES,
        f"{what} is {describe(shape)}, past the limit of {MOST_VALUES} values",
    )


def _log_wiring(layer: Layer) -> None:
    spec = layer.spec
    say("net.cpp:84", f"Creating Layer {spec.name}")
    for bottom in spec.bottom:
        say("net.cpp:406", f"{spec.name} <- {bottom}")
    for index, top in enumerate(spec.top or ["(automatic)"] * kind_of(spec).is_loss):
        if spec.bottom[index : index + 1] == [top]:
            say("net.cpp:367", f"{spec.name} -> {top} (in-place)")
        else:
            say("net.cpp:380", f"{spec.name} -> {top}")


def _log_set_up(step: Step, values_so_far: int) -> None:
    say("net.cpp:122", f"Setting up {step.name}")
    for top in step.tops:
        dims = "".join(f"{length} " for length in top.shape)
        say("net.cpp:129", f"Top shape: {dims}({math.prod(top.shape)})")
        if top.loss_weight:
            say("net.cpp:132", f"    with loss weight {top.loss_weight:g}")
    say("net.cpp:137", f"Memory required for data: {values_so_far * _BYTES_PER_VALUE}")


def _log_summary(graph: Graph) -> None:
    for step in reversed(graph.steps):
        if step.runs_backward:
            say("net.cpp:198", f"{step.name} needs backward computation.")
        else:
            say("net.cpp:200", f"{step.name} does not need backward computation.")
    for output in graph.outputs:
        say("net.cpp:242", f"This network produces output {output.name}")
    say("net.cpp:255", "Network initialization done.")
