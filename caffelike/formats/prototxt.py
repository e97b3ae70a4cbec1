"""Reading text files, and printing messages as Caffe prints them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from google.protobuf import text_encoding, text_format
from google.protobuf.descriptor import FieldDescriptor

from caffelike import strings
from caffelike.errors import InputError, TemplateError, error_context, require
from caffelike.formats import lint, schema, unknown_fields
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
    message, unknown = parse_leniently(text, message_class, source, keeps=lambda entry: True)
    if refused := [entry for entry in unknown if not entry.is_taken]:
        more = " (caffelike check lists all that is not supported)" if len(refused) > 1 else ""
        raise InputError(f"{source}:{refused[0].line}: {refused[0].message}{more}")
    return message


def parse_leniently(
    text: str,
    message_class: Any,
    source: str,
    keeps: Callable[[UnknownField], bool] = lambda entry: False,
) -> tuple[Any, list[UnknownField]]:
    """The message without its unknown fields, and those. Other errors raise, as they always do.

    Where `keeps` says so, a layer keeps the text of the setting in its `fork_field`.
    """
    unknown = unknown_fields.find(text, message_class)
    # By span, what replaces it. The lines keep their numbers.
    edits: dict[tuple[int, int], str] = defaultdict(str)
    for entry in unknown:
        holder = entry.holder if keeps(entry) else None
        # A built-in layer that a plug-in only extends still needs the rest of the block.
        node = holder.field if holder and not holder.kind.is_extended else entry.node
        if holder and (node.start, node.end) not in edits:
            words = (token[0] for token in lint.tokens(normalized(text[node.start : node.end])))
            written = "".join(word if word == ":" else f" {word}" for word in words).strip(",; ")
            content = text_encoding.CEscape(written.encode(), as_utf8=True)
            inside = holder.layer.value_start + 1
            edits[inside, inside] += f'fork_field: "{content}" '
        edits[node.start, node.end] = "\n" * text.count("\n", node.start, node.end)
    pieces, position = [], 0
    for (start, end), replacement in sorted(edits.items()):
        pieces += [text[position:start], replacement]
        position = end
    try:
        rest = normalized("".join(pieces) + text[position:])
        return text_format.Parse(rest, message_class()), unknown
    except text_format.ParseError as error:
        raise _explained(error, text, source) from None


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
