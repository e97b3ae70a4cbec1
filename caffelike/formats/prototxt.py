"""Reading text files, and printing messages as Caffe prints them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor

from caffelike import strings
from caffelike.errors import InputError, TemplateError, error_context, require
from caffelike.formats import lint, schema, unknown_fields
from caffelike.formats.kinds import kind_of
from caffelike.formats.recognition import without_needless_marks
from caffelike.formats.unknown_fields import UnknownField

_STRING_OR_LOOSE_MINUS = re.compile(rf"({lint.COMMENT_OR_STRING})|(?<=-)[ \t]+")
_LONGEST_QUOTE = 200


def read(path: str, message_class: Any) -> Any:
    return parse(read_text(path), message_class, path)


def read_text(path: str) -> str:
    require(not path.endswith(".m"), f"{path} is for MATLAB: {lint.MATCAFFE}")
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
    with suppress(text_format.ParseError):
        return text_format.Parse(normalized(text), message_class())
    unknown = unknown_fields.find(text, message_class)
    try:
        message = _parse_around(unknown, text, message_class)
    except text_format.ParseError as error:
        if not unknown or (error.GetLine() or 0) <= unknown[0].line:
            raise _explained(error, text, source) from None
    else:
        unknown = untaken(unknown, message)
    if unknown:
        more = " (caffelike check lists all that is not supported)" if len(unknown) > 1 else ""
        raise InputError(f"{source}:{unknown[0].line}: {unknown[0].message}{more}")
    return message


def parse_leniently(text: str, message_class: Any, source: str) -> tuple[Any, list[UnknownField]]:
    """The message without its unknown fields, and those. Other errors raise, as they always do."""
    unknown = unknown_fields.find(text, message_class)
    rest = unknown_fields.without(text, (entry.span for entry in unknown))
    return parse(rest, message_class, source), unknown


def parse_around(
    unknown: Sequence[UnknownField], text: str, message_class: Any, source: str
) -> Any:
    """Without the `unknown` fields. A layer keeps the text of its blocks that have any."""
    try:
        return _parse_around(unknown, text, message_class)
    except text_format.ParseError as error:
        raise _explained(error, text, source) from None


def _parse_around(unknown: Sequence[UnknownField], text: str, message_class: Any) -> Any:
    spans = (entry.holder[1] if entry.holder else entry.span for entry in unknown)
    message = text_format.Parse(normalized(unknown_fields.without(text, spans)), message_class())
    for blocks, span in dict.fromkeys(entry.holder for entry in unknown if entry.holder):
        words = (token[0] for token in lint.tokens(normalized(text[slice(*span)])))
        _block_at(message, blocks).fork_field.append(
            "".join(w if w == ":" else f" {w}" for w in words).strip(",; ")
        )
    for layer in filter(_is_extended, getattr(message, "layer", ())):
        _keep_known_fields(layer)
    return message


def _is_extended(layer: Any) -> bool:
    """The type of an old `layers` block is a number."""
    return isinstance(layer.type, str) and kind_of(layer).is_extended


def _keep_known_fields(layer: Any) -> None:
    """They go back into their blocks, and only the plug-in's own stay text."""
    text = " ".join(layer.fork_field)
    known, unknown = parse_leniently(text, schema.LayerParameter, f"layer {layer.name!r}")
    layer.MergeFrom(known)
    layer.fork_field[:] = [text[slice(*entry.span)].strip() for entry in unknown]


def _block_at(message: Any, blocks: unknown_fields.Blocks) -> Any:
    for name, index in blocks:
        content = getattr(message, name)
        message = content[index] if message.DESCRIPTOR.fields_by_name[name].is_repeated else content
    return message


def untaken(unknown: Sequence[UnknownField], message: Any) -> list[UnknownField]:
    """Those that are not the settings of a plug-in."""
    return [
        entry
        for entry in unknown
        if not (entry.holder and unknown_fields.plugin_type(_block_at(message, entry.holder[0])))
        if not (entry.holder and _is_extended(_block_at(message, entry.holder[0])))
    ]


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


def _explained(error: text_format.ParseError, text: str, source: str) -> InputError:
    place = f"{source}:{error.GetLine()}" if error.GetLine() else source
    line = text.split("\n")[(error.GetLine() or 1) - 1].partition("#")[0]
    reason = re.sub(r"^\d+(:\d+)? : ", "", str(error))
    if "\0" in text:
        reason = "this is UTF-16 or a binary file; a prototxt must be saved as UTF-8 text"
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        reason = f"curly quotes in {line.strip()[:_LONGEST_QUOTE]}; use straight ones"
    elif template := lint.TEMPLATE.search(re.sub(lint.COMMENT_OR_STRING, "", line)):
        return TemplateError(f"{place}: {lint.describe_template(template[0])}")
    elif "\\" in line:
        reason = lint.describe_backslashes(line.strip())
    elif len(reason) > 2 * _LONGEST_QUOTE:
        reason = f"{reason[:_LONGEST_QUOTE]} ... {reason[-_LONGEST_QUOTE:]}"
    return InputError(f"{place}: {reason}")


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
            elif field.name == "fork_field":
                yield indent + value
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
