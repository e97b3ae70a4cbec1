"""The definition of a net, recovered from a .caffemodel."""

import os
import re
from typing import Any, NamedTuple

from google.protobuf import message_factory, text_format
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from caffelike import hooks
from caffelike.errors import InputError, error_context, require
from caffelike.formats import binary, prototxt, wire
from caffelike.formats.kinds import kind_of
from caffelike.formats.own_caffe import own_caffe
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, NetParameter
from caffelike.formats.unknown_fields import UnknownField
from caffelike.formats.upgrade import upgrade_net

FORK_SETTINGS = "it has settings of a fork, which a model stores without their names"
# No schema has this number, so what is stored under it stays unknown.
_UNKNOWN_FIELD = wire.varint(59999 << 3) + wire.varint(0)


class Recovered(NamedTuple):
    net: NetParameter
    # The layers that have lost some settings, which were a fork's.
    incomplete: set[str]


def recover_net(path: str, phase: int) -> Recovered:
    """The layers of the net that saved a model, as they would be written for `phase`."""
    net = binary.read_definition(path, lambda content: _named(content, path) or _guessed(content))
    with error_context(path):
        require(
            net.layer or net.layers or binary.format_of(path) != "protobuf",
            "this is not a caffemodel",
        )
        # Old models name their inputs, but give them no shapes.
        shapeless = [] if net.input_dim or net.input_shape else list(net.input)
        incomplete = {
            layer.name or getattr(layer, "layer", layer).name
            for layer in (*net.layer, *net.layers)
            if _has_unknown_fields(layer)
        }
        net.DiscardUnknownFields()
        upgrade_net(net)
        for layer in net.layer:
            if layer.name in incomplete and not layer.type:  # V1 stores the type as a number too.
                layer.type = "Unknown"
        require(
            net.layer and all(layer.type and (layer.bottom or layer.top) for layer in net.layer),
            "it holds weights, but no definitions of layers; give the prototxt of its net as well",
        )
    layers = _without_splits(list(net.layer))
    # Caffe stamps its net's phase on every layer that has none.
    stamps = [layer.phase if layer.HasField("phase") else TRAIN for layer in layers]
    stamp = max((TRAIN, TEST), key=stamps.count)
    for layer in layers:
        _free_of_phase(layer, stamp, phase)
    inputs = [LayerParameter(name="input", type="Input", top=shapeless)] if shapeless else []
    return Recovered(NetParameter(name=net.name or None, layer=inputs + layers), incomplete)


def _named(content: bytes, path: str) -> NetParameter | None:
    """The net by way of the names in the project's caffe.proto, if that has all of its numbers."""
    caffe = own_caffe(os.path.dirname(path))
    if not (caffe and caffe.is_renumbered and "NetParameter" in caffe.messages):
        return None
    try:
        stored = message_factory.GetMessageClass(caffe.messages["NetParameter"]).FromString(content)
        if _has_unknown_fields(stored):
            return None
        text = text_format.MessageToString(stored)
        net, unknown = prototxt.parse_leniently(text, NetParameter, path, _is_for_plugin)
    except (DecodeError, InputError):
        return None
    for entry in unknown:
        for name, index in entry.blocks[:1]:
            if name in ("layer", "layers") and not _is_for_plugin(entry):
                getattr(net, name)[index].MergeFromString(_UNKNOWN_FIELD)
    return net


def _is_for_plugin(entry: UnknownField) -> bool:
    return entry.is_taken or bool(entry.holder and not entry.holder.kind.is_known)


def _guessed(content: bytes) -> NetParameter:
    chunks: list[wire.Chunk] = []
    for field in wire.fields(memoryview(content)):
        if field.number == wire.number_of(NetParameter, "layer") and field.payload:
            chunks += wire.delimited(NetParameter, "layer", [_renumbered(field.payload)])
        else:
            chunks.append(field.whole)
    return wire.parse(NetParameter, b"".join(chunks))


def _renumbered(layer: memoryview) -> bytes:
    """Move a known fork's block to our number, and mark a block that is not what Caffe's is."""
    fields = list(wire.fields(layer))
    type_number = wire.number_of(LayerParameter, "type")
    kind = b"".join(field.payload or b"" for field in fields if field.number == type_number)
    block, numbers = hooks.STORED_BLOCKS.get(kind.decode(errors="replace"), ("", []))
    parts = []
    for field in fields:
        part = bytes(field.whole)
        if field.number in numbers and field.payload is not None:
            part = b"".join(wire.delimited(LayerParameter, block, [field.payload]))
        try:
            LayerParameter.FromString(part)
        except DecodeError:
            part = _UNKNOWN_FIELD
        parts.append(part)
    return b"".join(parts)


def _has_unknown_fields(message: Any) -> bool:
    return bool(len(UnknownFieldSet(message))) or any(
        _has_unknown_fields(block)
        for field, content in message.ListFields()
        if field.message_type
        for block in (content if field.is_repeated else [content])
    )


def _without_splits(layers: list[LayerParameter]) -> list[LayerParameter]:
    kept: list[LayerParameter] = []
    originals: dict[str, str] = {}
    for layer in layers:
        layer.bottom[:] = [originals.get(name, name) for name in layer.bottom]
        is_split = kind_of(layer).is_split and len(layer.bottom) == 1
        if not (
            is_split and re.fullmatch(rf"{re.escape(layer.bottom[0])}_.*_\d+_split", layer.name)
        ):
            kept.append(layer)
            continue
        blob = layer.bottom[0]
        originals |= dict.fromkeys(layer.top, blob)
        if any(layer.loss_weight) and kept and blob in kept[-1].top:  # The Split had taken it over.
            weights = dict(zip(kept[-1].top, kept[-1].loss_weight, strict=False))
            weights[blob] = layer.loss_weight[0]
            kept[-1].loss_weight[:] = [weights.get(top, 0) for top in kept[-1].top]
    return kept


def _free_of_phase(layer: LayerParameter, stamp: int, phase: int) -> None:
    layer.ClearField("include")
    layer.ClearField("exclude")
    if layer.phase == stamp:
        layer.ClearField("phase")
    if stamp == TRAIN:
        if not layer.batch_norm_param.use_global_stats and layer.HasField("batch_norm_param"):
            layer.batch_norm_param.ClearField("use_global_stats")
        if phase == TEST and layer.transform_param.mirror:
            layer.transform_param.ClearField("mirror")
