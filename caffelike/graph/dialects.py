"""Giving the layers of a net the meaning that they have in its fork."""

from collections.abc import Iterable, Mapping

from caffelike import glog
from caffelike.errors import error_context
from caffelike.formats.recognition import BVLC, DIALECTS, Layers, chosen_dialect, recognise
from caffelike.formats.schema import LayerParameter, NetParameter
from caffelike.layers.base import CHANGED_TYPES, LAYER_TYPES, layer_class

_ASKED = "as asked"


def mark_dialects(layers: Layers, source: str, known: Mapping[str, str] = {}) -> dict[str, str]:
    """Set `dialect` in the layers whose meaning a fork changes. Return the dialects and reasons.

    `known` has those of the solver's train net, which need no second log line.
    """
    found = {**known, **recognise(layers)}
    if chosen := chosen_dialect():
        found = {chosen: _ASKED} | {name: why for name, why in found.items() if name != chosen}
    dialects = {
        name: found[name] for name in ([BVLC] if chosen == BVLC else _without_rivals(found))
    }
    # An overruled dialect's types are marked too, so that a snapshot records the choice.
    marks = {kind: BVLC for name in found for kind in CHANGED_TYPES[name]}
    marks |= {kind: name for name in dialects for kind in CHANGED_TYPES[name]}
    for layer in layers:
        if layer.type in marks and (chosen or not layer.dialect):
            layer.dialect = marks[layer.type]
    for name, reason in dialects.items():
        if name != BVLC and name not in known:
            glog.note(f"Reading {source} in {describe_dialect(name, reason, layers)}")
    return dialects


def describe_dialect(name: str, reason: str, layers: Layers) -> str:
    types = ", ".join(dict.fromkeys(layer.type for layer in layers if layer.dialect == name))
    effect = f"; that changes {types}" if types else ""
    cause = reason if reason == _ASKED else f"since {reason}"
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
        if layer.type in LAYER_TYPES:
            with error_context(f"layer {layer.name!r}"):
                layer_class(layer).spell_out(layer, earlier)
        earlier.append(layer)
