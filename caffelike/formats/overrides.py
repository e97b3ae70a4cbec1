"""Changing a message's fields by name, for `--set max_iter=100`."""

from collections.abc import Iterable
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor

from caffelike import strings
from caffelike.errors import InputError, error_context, require
from caffelike.formats.prototxt import normalized
from caffelike.formats.unknown_fields import describe_unknown_field


def override(message: Any, settings: Iterable[tuple[str, str]]) -> None:
    """Apply (field, value) pairs. A field may be dotted, and an empty value clears it.

    A repeated field takes a comma list, or several pairs; either replaces the file's entries.
    """
    cleared = set()
    for name, value in settings:
        with error_context(f"cannot set {name}={value}"):
            owner, field = _locate(message, strings.for_message(name))
            if name not in cleared or not value:
                owner.ClearField(field.name)
                cleared.add(name)
            if value:
                _assign(owner, field, strings.for_message(value))


def _locate(message: Any, dotted: str) -> tuple[Any, Any]:
    name, _, rest = dotted.partition(".")
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise InputError(describe_unknown_field(message.DESCRIPTOR, name))
    if not rest:
        return message, fields[name]
    require(fields[name].message_type and not fields[name].is_repeated, f"{name} is not one block")
    return _locate(getattr(message, name), rest)


def _assign(owner: Any, field: Any, value: str) -> None:
    is_list = field.is_repeated and not field.message_type
    for item in value.strip("[]").split(",") if is_list else [value]:
        item = item.strip()
        try:
            if field.type == FieldDescriptor.TYPE_STRING and not item.startswith(("'", '"')):
                owner.MergeFrom(type(owner)(**{field.name: [item] if is_list else item}))
            else:
                text = normalized(f"{field.name}: {item}")
                owner.MergeFrom(text_format.Parse(text, type(owner)()))
        except (text_format.ParseError, UnicodeError) as error:
            raise InputError(str(error).rpartition("': ")[2]) from None
