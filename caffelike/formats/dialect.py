"""The fields that forks add to Caffe's messages: which are set, refused or passed over."""

from collections.abc import Iterator
from typing import Any

from caffelike import glog, hooks
from caffelike.errors import require_none
from caffelike.formats.kinds import kind_of
from caffelike.formats.schema import (
    FIRST_FORK_FIELD,
    FIRST_TUNING_FIELD,
    LayerParameter,
    NetParameter,
)

_SHARED_BLOCKS = ("transform_param", "data_param", "loss_param")


def added_fields(message: Any) -> list[str]:
    """The forks' fields that are set in a message itself, and that change results."""
    numbered = ((field.number, field.name) for field, _ in message.ListFields())
    return [name for number, name in numbered if FIRST_FORK_FIELD <= number < FIRST_TUNING_FIELD]


def adapt_net(net: NetParameter) -> None:
    note_tuning(net)
    for layer in (layer for layer in net.layer if not kind_of(layer).is_plugin):
        for translate in hooks.FIELD_TRANSLATIONS:
            translate(layer, net)
        require_none(unhonoured_blocks(layer).values())


def unhonoured_blocks(layer: LayerParameter) -> dict[str, str]:
    """Those with a fork's field that only other types honour, each with its message."""
    kind = kind_of(layer)
    return {
        block: f"layer {layer.name!r}: {layer.type} does not support {', '.join(names)}"
        for block in _SHARED_BLOCKS
        if layer.HasField(block) and block not in kind.fork_blocks and not kind.is_plugin
        if (names := added_fields(getattr(layer, block)))
    }


def note_tuning(message: Any) -> None:
    if names := ", ".join(dict.fromkeys(_tuning_fields(message))):
        glog.note(f"Passing over fields that only tune a fork's speed or number type: {names}")


def _tuning_fields(message: Any) -> Iterator[str]:
    for field, value in message.ListFields():
        if field.number >= FIRST_TUNING_FIELD:
            yield field.name
        elif field.message_type and field.message_type.name not in ("BlobProto", "NetParameter"):
            for block in value if field.is_repeated else [value]:
                yield from _tuning_fields(block)
