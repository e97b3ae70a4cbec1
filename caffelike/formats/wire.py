"""The little of protobuf's wire format that lets large arrays stay where they are in memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from caffelike import strings
from caffelike.formats.schema import copy_of

Chunk = bytes | memoryview

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class Field(NamedTuple):
    number: int
    # Of a length-delimited field only.
    payload: memoryview | None
    whole: memoryview


def number_of(message: Any, name: str) -> int:
    return int(message.DESCRIPTOR.fields_by_name[name].number)


def fields(content: memoryview) -> Iterator[Field]:
    end = 0
    while (start := end) < len(content):
        tag, end = _read_varint(content, start)
        kind, payload = tag & 7, None
        if kind == _DELIMITED:
            length, at = _read_varint(content, end)
            payload, end = content[at : at + length], at + length
        elif kind == _VARINT:
            _, end = _read_varint(content, end)
        else:
            end += _FIXED_SIZES.get(kind, len(content))
        if end > len(content) or tag < 8:
            raise DecodeError
        yield Field(tag >> 3, payload, content[start:end])


def _read_varint(content: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(content[start : start + _LONGEST_VARINT]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, start + index + 1
    raise DecodeError


def delimited(message: Any, name: str, content: list[Chunk]) -> list[Chunk]:
    tag = number_of(message, name) << 3 | _DELIMITED
    return [varint(tag) + varint(sum(map(len, content))), *content]


def parse(message_class: Any, content: bytes) -> Any:
    """A message whose strings are all `str`: protobuf gives those that are not UTF-8 as bytes."""
    message = message_class.FromString(content)
    _recode(message, lambda value: strings.for_message(value).encode())
    return message


def serialize(message: Any) -> bytes:
    """The reverse of `parse`."""
    duplicate = copy_of(message)
    _recode(duplicate, strings.to_bytes)
    return bytes(duplicate.SerializePartialToString())


def _recode(message: Any, encode: Callable[[Any], bytes]) -> None:
    for field, content in message.ListFields():
        values = content if field.is_repeated else [content]
        if field.message_type:
            for value in values:
                _recode(value, encode)
        elif field.type == field.TYPE_STRING:
            # Only the wire format lets such bytes into a field.
            framed = [b"".join(delimited(message, field.name, [encode(text)])) for text in values]
            message.ClearField(field.name)
            message.MergeFromString(b"".join(framed))


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
