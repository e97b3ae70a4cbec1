"""Giving the layers of a net the meaning that they have in its fork."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from caffelike import glog
from caffelike.errors import InputError, error_context
from caffelike.formats.geometry import aligned_offsets
from caffelike.formats.recognition import BVLC, DIALECTS, Layers, chosen_dialect, recognise
from caffelike.formats.schema import LayerParameter, NetParameter
from caffelike.layers.base import CHANGED_TYPES, LAYER_TYPES, layer_class

ASKED = "as asked"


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
        if layer.type in LAYER_TYPES:
            with error_context(f"layer {layer.name!r}"):
                layer_class(layer).spell_out(layer, earlier)
        earlier.append(layer)


def is_undecided_crop(layer: LayerParameter, dialects: Mapping[str, str]) -> bool:
    """RCF's Crop is BVLC's."""
    is_bare = layer.type == "Crop" and len(layer.bottom) == 2 and not layer.HasField("crop_param")
    is_open = is_bare and not layer.dialect and not LAYER_TYPES["Crop"].takes_fork_fields
    return is_open and dialects.keys().isdisjoint({BVLC, "rcf"})


def doubts(layers: Layers, dialects: Mapping[str, str], source: str) -> Iterator[str]:
    """Where the layers of one phase could be of two forks, whose numbers would differ."""
    loss = next((layer for layer in layers if layer.type == "SigmoidCrossEntropyLoss"), None)
    if shifted := list(_shifted_crops(layers, dialects)):
        (name, offsets), more = shifted[0], f" (and {len(shifted) - 1} more)" * (len(shifted) > 1)
        hed = "--dialect hed" + (", which also balances the loss," if loss else "")
        yield (
            f"{source}: layer {name!r}{more}: this Crop has no crop_param, so it cuts at 0, as in "
            f"BVLC Caffe. The forks of HED and FCN align its bottoms, and cut at {offsets}; "
            f"choose with --dialect bvlc, {hed} or --dialect fcn"
        )
    is_guess = dialects.get("hed", "").endswith("ImageLabelmapData")
    if loss and is_guess and not any(layer.type == "Crop" for layer in layers):
        yield (
            f"{source}: layer {loss.name!r}: the net could be HED's or RCF's, whose losses and "
            "labels differ, and is read as HED's; choose with --dialect hed or --dialect rcf"
        )


def _shifted_crops(layers: Layers, dialects: Mapping[str, str]) -> Iterator[tuple[str, list[int]]]:
    for index, layer in enumerate(layers):
        with suppress(InputError):  # Then the forks could not run it.
            is_open = is_undecided_crop(layer, dialects)
            if is_open and any(offsets := aligned_offsets(layer, layers[:index])):
                yield layer.name, offsets
