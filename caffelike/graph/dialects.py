"""Giving a net's layers the meaning that they have in its fork, model or snapshot."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from caffelike import glog, hooks
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary
from caffelike.formats.kinds import kind_of
from caffelike.formats.own_caffe import own_caffes
from caffelike.formats.recognition import (
    BVLC,
    DIALECTS,
    Inferred,
    Layers,
    chosen_dialect,
    recognise,
)
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, NetParameter, RunState, copy_of
from caffelike.graph.rules import select_layers
from caffelike.layers.base import CHANGED_TYPES, layer_class

if TYPE_CHECKING:
    from caffelike.graph.loader import NetDefinition
    from caffelike.graph.model import Graph, Step

ASKED = "as asked"
# Python has only a header, and Input also stands for the `input` fields of older nets.
_SOURCELESS = ("Python", "Input")
# The changed sources that this process has warned of.
_warned: set[Path] = set()


def mark_dialects(layers: Layers, source: str, known: Mapping[str, str] = {}) -> dict[str, str]:
    """Set `dialect` in the layers whose meaning a fork changes. Return the dialects and reasons.

    `known` has those of the solver's train net, which need no second log line.
    """
    found = {**known, **recognise(layers)}
    if chosen := chosen_dialect():
        found = {chosen: ASKED} | {name: why for name, why in found.items() if name != chosen}
    dialects = {
        name: found[name] for name in ([BVLC] if chosen == BVLC else _without_rivals(found))
    }
    # An overruled dialect's types are marked too, so that a snapshot records the choice.
    marks = {kind: BVLC for name in found for kind in CHANGED_TYPES[name]}
    marks |= {kind: name for name in dialects for kind in CHANGED_TYPES[name]}
    if not chosen and all(isinstance(why, Inferred | _Read) for why in found.values()):
        _follow_sources(layers, source, marks, dialects)
    _mark((layer for layer in layers if chosen or not layer.dialect), marks)
    for name, reason in dialects.items():
        if name != BVLC and name not in known:
            glog.note(f"Reading {source} in {describe_dialect(name, reason, layers)}")
    return dialects


class _Read(str):
    """The reason for a dialect that the project's own sources showed."""


def _follow_sources(
    layers: Layers, source: str, marks: dict[str, str], dialects: dict[str, str]
) -> None:
    """Each type whose source is known gets that meaning, since projects mix the forks' files."""
    kinds = {layer.type: kind_of(layer) for layer in layers}
    # A Caffe that lacks one of the net's types is not the one that ran it.
    needed = [name for name, kind in kinds.items() if not (kind.is_plugin or name in _SOURCELESS)]
    caffes = [
        caffe for caffe in own_caffes(os.path.dirname(source)) if all(map(caffe.files_of, needed))
    ]
    if len(caffes) != 1:
        return
    known = {
        kind: forks
        for kind in sorted(set(needed) & set().union(*CHANGED_TYPES.values()))
        if (forks := caffes[0].forks_of(kind))
    }
    for kind, forks in known.items():
        if meanings := [fork for fork in forks if kind in CHANGED_TYPES.get(fork, ())]:
            fork = marks[kind] if marks.get(kind) in meanings else meanings[0]
            file = os.path.relpath(caffes[0].files_of(kind)[-1].with_suffix(".cpp"))
            marks[kind], dialects[fork] = fork, _Read(f"{file} is that fork's")
    doubtful = set(hooks.UNDECIDED_TYPES).union(marks, *(CHANGED_TYPES[name] for name in dialects))
    marks |= {kind: BVLC for kind in doubtful & known.keys() if marks.get(kind) not in known[kind]}
    for name in list(dialects):
        types = CHANGED_TYPES[name] & kinds.keys()
        if types and all(marks.get(kind) != name for kind in types):
            del dialects[name]


def unknown_changes(definition: "NetDefinition") -> list[Path]:
    """The changed files of the project's Caffe that this net, or its solver, would run."""
    if not (caffes := own_caffes(definition.paths.folder)):
        return []
    net, solver_type = definition.net, definition.solver_type
    layers = net.layer if solver_type else select_layers(net, definition.state).layer
    has_loss = any(kind_of(layer).is_loss or layer.loss_weight for layer in layers)
    backward = bool(solver_type) or net.force_backward or has_loss
    return [file for each in caffes for file in each.unknown_changes(layers, solver_type, backward)]


def describe_changes(files: Iterable[Path]) -> str:
    return (
        f"the project's own Caffe has unknown changes in {', '.join(map(os.path.relpath, files))}. "
        "caffelike does not use that code, so its results may differ"
    )


def warn_of_changes(definition: "NetDefinition") -> None:
    if files := [file for file in unknown_changes(definition) if file not in _warned]:
        _warned.update(files)
        glog.warn(describe_changes(files))


def _mark(layers: Iterable[LayerParameter], marks: Mapping[str, str]) -> None:
    """`marks` has the dialect of each type."""
    for layer in layers:
        if dialect := marks.get(layer.type):
            layer.dialect = dialect


def describe_dialect(name: str, reason: str, layers: Layers) -> str:
    types = ", ".join(dict.fromkeys(layer.type for layer in layers if layer.dialect == name))
    effect = f"; that changes {types}" if types else ""
    cause = reason if reason == ASKED else f"since {reason}"
    return f"the dialect {name} ({DIALECTS[name].fork}), {cause}{effect}"


def _without_rivals(names: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for name in names:
        if all(CHANGED_TYPES[name].isdisjoint(CHANGED_TYPES[other]) for other in kept):
            kept.append(name)
    return kept


def spell_out(net: NetParameter) -> None:
    """Write into the layers of one phase what their forks work out from the layers before."""
    earlier: list[LayerParameter] = []
    for layer in net.layer:
        if kind_of(layer).is_known:
            with error_context(f"layer {layer.name!r}"):
                layer_class(layer).spell_out(layer, earlier)
        earlier.append(layer)


def follow_model(graphs: Iterable["Graph"], path: str) -> None:
    """A deploy net has lost the layers that show its fork, but the model that it trained has them.

    Only undecided types follow. A loss does not, since weights also start other forks' nets.
    """
    for graph in graphs:
        if shown := dialect_of_model(graph, path):
            graph.warnings.clear()
            _adopt(graph, _decided_by(shown[0]), f"in {path} {shown[1]}")


def spell_out_for_models(graph: "Graph", paths: Iterable[str]) -> None:
    """`follow_model`, for a deploy net that is only written as text, and so has no first pass."""
    net = graph.definition.net
    for name, _ in filter(None, (dialect_of_model(graph, path) for path in paths)):
        graph.warnings.clear()
        _mark(net.layer, _decided_by(name))
        with error_context(graph.source):
            spell_out(net)
    for warning in graph.warnings:
        glog.warn(warning)


def dialect_of_model(graph: "Graph", path: str) -> tuple[str, str] | None:
    """A dialect and its reason, if the net's own text leaves a layer of the model undecided."""
    undecided = {
        (step.name, step.spec.type)
        for step in graph.steps
        if (is_undecided := hooks.UNDECIDED_TYPES.get(step.spec.type))
        if is_undecided(step.spec, graph.definition.dialects)
    }
    if undecided:
        with suppress(InputError):  # A fork's fields may have the numbers of Caffe's.
            layers = binary.read_definition(path).layer
            name, reason = next(iter(recognise(layers).items()), (BVLC, ""))
            types = {layer.type for layer in layers if (layer.name, layer.type) in undecided}
            if types & CHANGED_TYPES[name]:
                return name, reason
    return None


def _decided_by(dialect: str) -> dict[str, str]:
    return dict.fromkeys(hooks.UNDECIDED_TYPES.keys() & CHANGED_TYPES[dialect], dialect)


def marks_of(graph: "Graph") -> list[dict[str, str]]:
    """For a RunState: the dialect that each type must have in a resumed run."""
    marks = {step.spec.type: step.spec.dialect for step in graph.steps if step.spec.dialect}
    return [{"type": kind, "dialect": name} for kind, name in marks.items()]


def follow_snapshot(graphs: Iterable["Graph"], run: RunState) -> None:
    """The run goes on as it began, unless the user names a dialect."""
    marks = {mark.type: mark.dialect for mark in run.dialects}
    for graph in graphs:
        now = {step.spec.type: step.spec.dialect for step in graph.steps}
        changes = {kind: name for kind, name in marks.items() if now.get(kind, name) != name}
        if changes and ASKED not in graph.definition.dialects.values():
            graph.warnings.clear()
            _adopt(graph, changes, "the snapshot was trained in it")


def _adopt(graph: "Graph", marks: Mapping[str, str], reason: str) -> None:
    net = graph.definition.net
    _mark(net.layer, marks)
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


def _change_meaning(step: "Step", written: LayerParameter) -> None:
    spec, old = copy_of(written), step.layer
    spec.bottom[:], spec.loss_weight[:] = step.spec.bottom, step.spec.loss_weight  # After Splits.
    kind = layer_class(spec)
    if kind is type(old) and spec.crop_param == old.spec.crop_param:
        old.spec.dialect = spec.dialect
        return
    shapes = [bottom.shape for bottom in step.bottoms]
    advice = f"it was trained in the dialect {spec.dialect}; give --dialect {spec.dialect}"
    require(not (old.is_own_module or old.declared or step.is_edited), advice)
    layer = kind(spec, TRAIN if old.training else TEST, old.paths)
    layer.configure()
    require(layer.top_shapes(*shapes) == old.top_shapes(*shapes), advice)
    step.replace_layer(layer, layer.lower(*shapes))
