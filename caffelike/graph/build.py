"""Building the graph, a layer at a time."""

import math

from caffelike import glog
from caffelike.errors import blame, require
from caffelike.formats.blobs import Shape, describe
from caffelike.formats.schema import TRAIN, LayerParameter, NetParameter, NetState
from caffelike.graph import report
from caffelike.graph.backward import force_backward, mark_backward
from caffelike.graph.in_place import refuse_overwritten_inputs
from caffelike.graph.model import Graph, Step, Value
from caffelike.graph.parameters import ParameterTable
from caffelike.graph.rules import select_layers
from caffelike.graph.splits import insert_splits
from caffelike.layers.base import Layer, layer_class
from caffelike.layers.sources import Input
from caffelike.paths import Paths
from caffelike.randomness import fillers

# Caffe's own limits on a blob.
MOST_VALUES = 2**31 - 1
MOST_AXES = 32


def build_graph(net: NetParameter, state: NetState, source: str, paths: Paths) -> Graph:
    """Check an upgraded net, read from `source`, and lay it out. No weights are allocated."""
    with blame(source):
        net = select_layers(net, state)
        require(net.layer, "the net has no layers" + report.describe_state(state))
        report.echo(net)
        specs = insert_splits(net.layer)
    if net.debug_info:
        glog.warn(f"{source}: debug_info in a net has no effect on training, as in Caffe")
    builder = _Builder(net, source, paths)
    for spec in specs:
        builder.add(spec)
    graph = builder.graph()
    refuse_overwritten_inputs(graph)
    mark_backward(graph)
    report.summary(graph)
    if graph.force_backward:
        force_backward(graph)
    return graph


class _Builder:
    def __init__(self, net: NetParameter, source: str, paths: Paths) -> None:
        self.net, self.source, self.paths = net, source, paths
        self.steps: list[Step] = []
        self.table = ParameterTable(net.force_backward)
        self.names: set[str] = set()
        self.unread: dict[str, Value] = {}
        self.value_count = 0

    def add(self, spec: LayerParameter) -> None:
        place = f"{self.source}: layer {spec.name!r}"
        with blame(place):
            report.creating(spec)
            layer = layer_class(spec.type)(spec, self.net.state.phase, self.paths)
            _check_counts(layer)
            layer.configure()
            for field in layer.ignored_fields():
                glog.warn(f"{place}: {field} has no effect, as in Caffe")
            bottoms = [self.unread.pop(name) for name in spec.bottom]
            report.wiring(layer)
            _declare_blobs(layer, [value.shape for value in bottoms])
            step = Step(layer, bottoms, self._tops(layer, bottoms), place)
            self.value_count += sum(math.prod(top.shape) for top in step.tops)
            report.set_up(step, self.value_count)
            self.table.add(step)
            self.steps.append(step)

    def _tops(self, layer: Layer, bottoms: list[Value]) -> list[Value]:
        spec = layer.spec
        shapes = layer.top_shapes(*(value.shape for value in bottoms))
        weights = list(spec.loss_weight) or [float(layer.is_loss)] + [0] * (len(shapes) - 1)
        require(len(weights) == len(shapes), "give one loss_weight for each top, or none")
        if not spec.top:  # A loss without a top counts, but is never shown.
            return [Value("(automatic)", shapes[0], object(), weights[0])] if shapes else []
        tops = []
        for index, (name, shape, weight) in enumerate(zip(spec.top, shapes, weights, strict=True)):
            _check_size(f"top {name!r}", shape)
            buffer = bottoms[0].buffer if layer.shares_memory() else object()
            if spec.bottom[index : index + 1] == [name]:
                require(
                    layer.runs_in_place,
                    f"{spec.type} cannot run in place; give top {name!r} a name of its own",
                )
                buffer = bottoms[index].buffer
            else:
                require(
                    name not in self.names,
                    f"top {name!r} is already taken; a layer may overwrite its bottom "
                    "only if nothing else reads that blob as it was",
                )
            self.names.add(name)
            self.unread[name] = Value(name, shape, buffer, weight)
            tops.append(self.unread[name])
        return tops

    def graph(self) -> Graph:
        return Graph(
            name=self.net.name,
            source=self.source,
            is_train=self.net.state.phase == TRAIN,
            force_backward=self.net.force_backward,
            steps=self.steps,
            parameters=self.table.finish(),
            inputs=[
                top for step in self.steps if isinstance(step.layer, Input) for top in step.tops
            ],
            outputs=[self.unread[name] for name in sorted(self.unread)],
        )


def _check_counts(layer: Layer) -> None:
    spec = layer.spec
    counts = [
        ("bottom", len(spec.bottom), layer.bottom_count),
        ("top", len(spec.top) or int(layer.is_loss), layer.top_count),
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


def _declare_blobs(layer: Layer, shapes: list[Shape]) -> None:
    layer.declared = layer.declare(*shapes)
    spec, count = layer.spec, len(layer.declared)
    require(len(spec.param) <= count, f"it has {len(spec.param)} param blocks for {count} blobs")
    require(len(spec.blobs) in (0, count), f"it has {len(spec.blobs)} inline blobs, not {count}")
    for blob in layer.declared:
        _check_size(f"its {blob.name}", blob.shape)
        if not spec.blobs:
            with blame(blob.filler_field):
                fillers.check(blob.filler, blob.shape)


def _check_size(what: str, shape: Shape) -> None:
    require(len(shape) <= MOST_AXES, f"{what} has more than {MOST_AXES} axes")
    require(min(shape, default=1) > 0, f"{what} is {describe(shape)}; each dim must be positive")
    require(
        math.prod(shape) <= MOST_VALUES,
        f"{what} is {describe(shape)}, past the limit of {MOST_VALUES} values",
    )
