"""The fields in which two messages differ, with their defaults filled in."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from caffelike.formats.unknown_fields import UnknownField

UNSET = "not set"
# Giving one of these at all changes what Caffe does, whatever its value.
_PRESENCE_MATTERS = ("ignore_label", "mean_file")
_PATH_IN_BLOCK = re.compile(r'(\w*(?:file|source|path|dir|folder)\w* : )"[^"]*"')


@dataclass(frozen=True)
class Field:
    path: str
    a: str
    b: str

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_in_both(self) -> bool:
        return UNSET not in (self.a, self.b)


def differing(a: Any, b: Any, prefix: str = "") -> Iterator[Field]:
    given = {field.number: field for message in (a, b) for field, _ in message.ListFields()}
    for _, field in sorted(given.items()):
        path, values = prefix + field.name, (getattr(a, field.name), getattr(b, field.name))
        if not field.message_type:
            texts = _text(a, field), _text(b, field)
            yield from [Field(path, *texts)] if texts[0] != texts[1] else []
        elif not field.is_repeated:
            yield from differing(*values, f"{path}.")
        else:
            blank = type([*values[0], *values[1]][0])()
            for index, pair in enumerate(zip_longest(*values, fillvalue=blank)):
                yield from differing(pair[0], pair[1], f"{path}[{index}].")


def _text(message: Any, field: Any) -> str:
    if field.name in _PRESENCE_MATTERS and not message.HasField(field.name):
        return UNSET
    content = getattr(message, field.name)
    values = content if field.is_repeated else [content]
    return ", ".join(_scalar(field, value) for value in values) or UNSET


def _scalar(field: Any, value: Any) -> str:
    if field.enum_type:
        return str(field.enum_type.values_by_number[value].name)
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return f"{value + 0.0:g}"  # 0.00392157 is 1 / 255, to the digits that people write.
    return f'"{value}"' if isinstance(value, str) else str(value).lower()


def fork_settings(unknown: Iterable[UnknownField], depth: int) -> dict[str, str]:
    """A fork's fields by their path, from `depth` blocks down. Their defaults are not known."""
    found: dict[str, list[str]] = {}
    for field in unknown:
        blocks = (f"{name}[{index}]" if index else name for name, index in field.blocks[depth:])
        value = _PATH_IN_BLOCK.sub(r'\1"..."', field.value)
        found.setdefault(".".join([*blocks, field.name]), []).append(value)
    return {path: ", ".join(values) for path, values in found.items()}


def differing_settings(a: dict[str, str], b: dict[str, str]) -> Iterator[Field]:
    fields = (Field(path, a.get(path, UNSET), b.get(path, UNSET)) for path in a | b)
    return (field for field in fields if field.a != field.b)
