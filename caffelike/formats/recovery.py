"""The definition of a net, recovered from a .caffemodel."""

import re
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from caffelike import glog
from caffelike.errors import error_context, require
from caffelike.formats import binary
from caffelike.formats.schema import TEST, TRAIN, LayerParameter, NetParameter, copy_of
from caffelike.formats.upgrade import upgrade_net

_ADVICE = "give the prototxt of its net as well"


def recover_net(path: str, phase: int) -> NetParameter:
    """The layers of the net that saved a model, as they would be written for `phase`."""
    net = binary.read_definition(path)
    with error_context(path):
        # Old models name their inputs, but give them no shapes.
        shapeless = [] if net.input_dim or net.input_shape else list(net.input)
        for old in net.layers:
            _require_readable(old, old.name or old.layer.name)
        upgrade_net(net)
        require(
            net.layer and all(layer.type and (layer.bottom or layer.top) for layer in net.layer),
            f"it holds no definitions of layers; {_ADVICE}",
        )
        layers = _without_splits([copy_of(layer) for layer in net.layer])
        # Caffe stamps its net's phase on every layer that has none.
        stamps = [layer.phase if layer.HasField("phase") else TRAIN for layer in layers]
        stamp = max((TRAIN, TEST), key=stamps.count)
        for layer in layers:
            _require_readable(layer, layer.name)
            _free_of_phase(layer, stamp, phase)
    inputs = [LayerParameter(name="input", type="Input", top=shapeless)] if shapeless else []
    return NetParameter(name=net.name or None, layer=inputs + layers)


def _require_readable(layer: Any, name: str) -> None:
    """Each fork numbers its fields in its own way, so only a prototxt tells what they are."""
    if _has_unknown_fields(layer):
        problem = f"layer {name!r} has settings of a fork, which a model stores without their names"
        require(not layer.bottom or "Loss" in str(layer.type), f"{problem}; {_ADVICE}")
        glog.warn(f"{problem}; they are left out")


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
        is_split = layer.type == "Split" and len(layer.bottom) == 1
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
