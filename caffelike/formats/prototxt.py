"""Reading text files, and printing messages as Caffe prints them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor

from caffelike import strings
from caffelike.errors import InputError, did_you_mean, error_context
from caffelike.formats import lint, schema
from caffelike.formats.recognition import without_needless_marks

_UNKNOWN_FIELD = re.compile(r'Message type "(\S+)" has no field named "(\w+)"')
_STRING_OR_LOOSE_MINUS = re.compile(rf"({lint.COMMENT_OR_STRING})|(?<=-)[ \t]+")
_LONGEST_QUOTE = 200


def read(path: str, message_class: Any) -> Any:
    return parse(read_text(path), message_class, path)


def read_text(path: str) -> str:
    # Comments come in any legacy encoding, and Caffe does not mind.
    with error_context(path), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(lint.MOST_CHARACTERS + 1)
    lint.check(text, path)
    return text


def is_solver(text: str) -> bool:
    """Whether more of its outermost fields are a solver's than a net's."""
    depth = lead = 0
    for token in lint.tokens(text):
        depth += (token[0] in "{<") - (token[0] in "}>")
        if depth == 0 and token[0].isascii():
            lead += token[0] in schema.SolverParameter.DESCRIPTOR.fields_by_name
            lead -= token[0] in schema.NetParameter.DESCRIPTOR.fields_by_name
    return lead > 0


def parse(text: str, message_class: Any, source: str) -> Any:
    try:
        return text_format.Parse(normalized(text), message_class())
    except text_format.ParseError as error:
        place = f"{source}:{error.GetLine()}" if error.GetLine() else source
        raise InputError(f"{place}: {_explain(error, text)}") from None


def normalized(text: str) -> str:
    """Unlike Python's parser, Caffe's takes any bytes in a string, and a space after a minus."""
    return _STRING_OR_LOOSE_MINUS.sub(_normalized_token, strings.for_message(text))


def _normalized_token(match: re.Match[str]) -> str:
    token = match[1] or ""
    if "\\" in token and not token.startswith("#"):
        with suppress(ValueError):  # A wrong escape, which the parser reports.
            value = strings.for_message(text_encoding.CUnescape(token[1:-1]))
            return f'"{text_encoding.CEscape(value.encode(), as_utf8=True)}"'
    return token


def describe_unknown_field(descriptor: Any, name: str) -> str:
    return f"{descriptor.name} has no field {name!r}{did_you_mean(name, descriptor.fields_by_name)}"


def _explain(error: text_format.ParseError, text: str) -> str:
    if "\0" in text:
        return "this is UTF-16 or a binary file; a prototxt must be saved as UTF-8 text"
    if unknown := _UNKNOWN_FIELD.search(str(error)):
        message, name = unknown.groups()
        problem = describe_unknown_field(schema.superset.FindMessageTypeByName(message), name)
        return f"{problem} (caffelike check lists all such fields, and the forks that have them)"
    line = text.split("\n")[(error.GetLine() or 1) - 1].partition("#")[0]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return f"curly quotes in {line.strip()[:_LONGEST_QUOTE]}; use straight ones"
    if "\\" in line:
        return lint.describe_backslashes(line.strip())
    detail = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if len(detail) > 2 * _LONGEST_QUOTE:
        return f"{detail[:_LONGEST_QUOTE]} ... {detail[-_LONGEST_QUOTE:]}"
    return detail


def render(message: Any) -> str:
    """The text that C++ protobuf gives, which differs from Python's in how floats look."""
    if isinstance(message, schema.NetParameter):
        message = without_needless_marks(message)
    return "".join(line + "\n" for line in _lines(message, ""))


def _lines(message: Any, indent: str) -> Iterator[str]:
    for field, content in message.ListFields():
        for value in content if field.is_repeated else [content]:
            if field.type == FieldDescriptor.TYPE_MESSAGE:
                yield f"{indent}{field.name} {{"
                yield from _lines(value, indent + "  ")
                yield f"{indent}}}"
            else:
                yield f"{indent}{field.name}: {_scalar(field, value)}"


def _scalar(field: Any, value: Any) -> str:
    match field.type:
        case FieldDescriptor.TYPE_FLOAT:
            short = f"{value:.6g}"
            return short if float(np.float32(short)) == value else f"{value:.9g}"
        case FieldDescriptor.TYPE_STRING | FieldDescriptor.TYPE_BYTES:
            content = strings.to_bytes(value) if isinstance(value, str) else value
            return f'"{text_encoding.CEscape(content, as_utf8=False)}"'
        case FieldDescriptor.TYPE_ENUM:
            return str(field.enum_type.values_by_number[value].name)
    return str(value).lower()
