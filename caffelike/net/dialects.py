"""A net that is already built follows the dialect of a model or snapshot that it is given."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary
from caffelike.formats.recognition import BVLC, recognise
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, RunState, copy_of
from caffelike.graph.dialects import ASKED, describe_dialect, is_undecided_crop, spell_out
from caffelike.graph.model import Graph, Step
from caffelike.graph.rules import select_layers
from caffelike.layers.base import CHANGED_TYPES, Impure, layer_class


def follow_model(graphs: Iterable[Graph], path: str) -> None:
    """A deploy net has lost the layers that show its fork, but the model that it trained has them.

    Only Crop follows. A loss does not, since weights are also the start of other forks' nets.
    """
    for graph in graphs:
        if shown := dialect_of_model(graph, path):
            graph.doubts.clear()
            _adopt(graph, {"Crop": shown[0]}, f"in {path} {shown[1]}")


def spell_out_for_models(graph: Graph, paths: Iterable[str]) -> None:
    """`follow_model`, for a deploy net that is only written as text, and so has no first pass."""
    net = graph.definition.net
    for shown in filter(None, (dialect_of_model(graph, path) for path in paths)):
        graph.doubts.clear()
        for layer in (layer for layer in net.layer if layer.type == "Crop"):
            layer.dialect = shown[0]
        with error_context(graph.source):
            spell_out(net)
    for doubt in graph.doubts:
        glog.warn(doubt)


def dialect_of_model(graph: Graph, path: str) -> tuple[str, str] | None:
    """A dialect and its reason, if the net's own text leaves a Crop of the model undecided."""
    dialects = graph.definition.dialects
    if names := {step.name for step in graph.steps if is_undecided_crop(step.spec, dialects)}:
        with suppress(InputError):  # A fork's fields may have the numbers of Caffe's.
            layers = binary.read_definition(path).layer
            name, reason = next(iter(recognise(layers).items()), (BVLC, ""))
            has_them = any(layer.type == "Crop" and layer.name in names for layer in layers)
            if has_them and "Crop" in CHANGED_TYPES[name]:
                return name, reason
    return None


def marks_of(graph: Graph) -> list[dict[str, str]]:
    """For a RunState: the dialect that each type must have in a resumed run."""
    marks = {step.spec.type: step.spec.dialect for step in graph.steps if step.spec.dialect}
    return [{"type": kind, "dialect": name} for kind, name in marks.items()]


def follow_snapshot(graphs: Iterable[Graph], run: RunState) -> None:
    """The run goes on as it began, unless the user names a dialect."""
    marks = {mark.type: mark.dialect for mark in run.dialects}
    for graph in graphs:
        now = {step.spec.type: step.spec.dialect for step in graph.steps}
        changes = {kind: name for kind, name in marks.items() if now.get(kind, name) != name}
        if changes and ASKED not in graph.definition.dialects.values():
            graph.doubts.clear()
            _adopt(graph, changes, "the snapshot was trained in it")


def _adopt(graph: Graph, marks: Mapping[str, str], reason: str) -> None:
    net = graph.definition.net
    for layer in net.layer:
        if layer.type in marks:
            layer.dialect = marks[layer.type]
    with error_context(graph.source), glog.collected_warnings():
        spell_out(selected := select_layers(net, graph.definition.state))
    specs = (layer for layer in selected.layer if layer.type in marks)
    steps = (step for step in graph.steps if step.spec.type in marks)
    for step, spec in zip(steps, specs, strict=True):
        with error_context(step.place):
            _change_meaning(step, spec)
    for name in dict.fromkeys(marks.values()):
        what = "BVLC's meanings" if name == BVLC else describe_dialect(name, reason, net.layer)
        glog.note(f"Reading {graph.source} in {what}")


def _change_meaning(step: Step, written: LayerParameter) -> None:
    spec, old = copy_of(written), step.layer
    spec.bottom[:], spec.loss_weight[:] = step.spec.bottom, step.spec.loss_weight  # After Splits.
    kind = layer_class(spec)
    if kind is type(old) and spec.crop_param == old.spec.crop_param:
        old.spec.dialect = spec.dialect
        return
    shapes = [bottom.shape for bottom in step.bottoms]
    advice = f"it was trained in the dialect {spec.dialect}; give --dialect {spec.dialect}"
    require(not (isinstance(old, Impure) or old.declared or step.is_edited), advice)
    layer = kind(spec, TRAIN if old.training else TEST, old.paths)
    layer.configure()
    require(layer.top_shapes(*shapes) == old.top_shapes(*shapes), advice)
    step.replace_layer(layer, layer.lower(*shapes))
