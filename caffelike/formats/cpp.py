"""The functions in Caffe's C++ and the messages in its caffe.proto, and their digests.

A digest is blind to layout, comments, log lines and checks.
"""

import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

# Written by tools/digest_sources.py. Each line has a fork's name, and then its digests.
TABLE = Path(__file__).with_name("sources.txt")
SUFFIXES = (".cpp", ".cu", ".hpp")

_STRING_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.S
)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\n)*.*")
_LOG_LINE = re.compile(r"\b(?:[DV]?LOG(?:_IF)?|D?CHECK(?:_[A-Z]{2})?)\s*\([^;]*;")
# The solver telling the layers its iteration. A layer that reads it has changed as well.
_ITERATION = re.compile(r"[\w:>-]*\b(?:set_\w*iter\w*\(|SendMessage\(\w+,\s*&)iter_\);")
# What is left of a check or of a loop that only logged.
_IDLE = re.compile(
    r"\b(?:if|for)\s*\((?:[^(){}]|\((?:[^(){}]|\([^(){}]*\))*\))*\)\s*\{\s*\}(?!\s*else)"
)
# The solver's code for one choice. Adding a choice leaves the others as they are.
_CHOICE = re.compile(
    r"(?:\belse\s+)?\bif\s*\(\s*(?:lr_policy|regularization_type)\s*==\s*(\w+)\s*\)\s*"
    r"(\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})"
)
_NAME = re.compile(r"(?:(\w+)(?:<[\w, ]*>)?\s*::\s*)?(~?\w+)\s*(?:<[\w, ]*>\s*)?\(")
_MACRO_CALL = re.compile(r"\b[A-Z_]{4,}\([^()]*\)")
_DECLARATION = re.compile(
    r"\b(?P<scope>message|enum)\s+(?P<title>\w+)\s*\{|(?P<brace>[{}])"
    r"|(?:\b(?P<label>optional|required|repeated)\s+(?P<type>[\w.]+)\s+)?"
    r"\b(?P<name>\w+)\s*=\s*(?P<number>-?\d+)\s*"
    r"""(?:\[[^]]*?default\s*=\s*(?P<default>"[^"]*"|'[^']*'|[^\s,\]]+))?"""
)


class Function(NamedTuple):
    name: str
    digest: str


def digest(text: str) -> str:
    return f"{zlib.crc32(''.join(text.split()).encode()):08x}"


def functions(source: bytes) -> Iterator[Function]:
    """Methods are named with their class, also where they are defined inside it."""
    # A string stays in the digest, but its braces and semicolons must not count as code.
    text = _STRING_OR_COMMENT.sub(
        lambda found: digest(found[1]) if found[1] else " ", _text(source)
    )
    text = _IDLE.sub("", _LOG_LINE.sub("", _ITERATION.sub("", text)))
    depth, start, name, owner = 0, 0, "", ""
    for mark in re.finditer("[{};]", text):
        if depth:
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
            if not depth:
                body = text[start : mark.end()]
                yield Function(name, digest(name + _CHOICE.sub("", body)))
                for choice, branch in _CHOICE.findall(body):
                    yield Function(f"{name}/{choice}", digest(choice + branch))
                start = mark.end()
            continue
        if mark[0] == "{":
            head = _MACRO_CALL.sub("", _DIRECTIVE.sub("", text[start : mark.start()]))
            if found := _NAME.search(head):
                depth, name = 1, "::".join(filter(None, (found[1] or owner, found[2])))
            elif found := re.search(r"\bclass\s+(\w+)\s*(:|$)", head):
                owner = found[1]
        elif mark[0] == "}":
            owner = ""
        start = mark.end()


def messages(source: bytes) -> dict[str, Any]:
    """The descriptors of a caffe.proto by name, or none if protobuf would not compile it."""
    text = _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", _text(source))
    file = FileDescriptorProto(name="caffe.proto", package="caffe")
    scopes: list[Any] = [file]
    try:
        for found in _DECLARATION.finditer(text):
            scope = scopes[-1]
            if found["scope"]:
                nested = "message_type" if scope is file else "nested_type"
                siblings = getattr(scope, "enum_type" if found["scope"] == "enum" else nested)
                scopes.append(siblings.add(name=found["title"]))
            elif found["brace"]:
                scopes = [*scopes, scope] if found["brace"] == "{" else scopes[:-1]
            elif found["label"]:
                scope.field.append(_field(found))
            elif hasattr(scope, "value"):
                scope.value.add(name=found["name"], number=int(found["number"]))
        compiled = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    except (AttributeError, IndexError, TypeError, ValueError):
        return {}
    return dict(compiled.message_types_by_name)


def _field(found: re.Match[str]) -> FieldDescriptorProto:
    field = FieldDescriptorProto(name=found["name"], number=int(found["number"]))
    field.label = field.LABEL_REPEATED if found["label"] == "repeated" else field.LABEL_OPTIONAL
    if found["type"].islower() and hasattr(field, scalar := f"TYPE_{found['type'].upper()}"):
        field.type = getattr(field, scalar)
    else:
        field.type_name = found["type"]
    if found["default"]:
        field.default_value = found["default"].strip("\"'")
    return field


def default_of(field: Any) -> Any:
    """As Python code wants it. It is None for a block."""
    if field.is_repeated:
        return []
    if field.enum_type:
        return field.enum_type.values_by_number[field.default_value].name
    is_float = field.type == field.TYPE_FLOAT
    return float(f"{field.default_value:.7g}") if is_float else field.default_value


def field_digest(field: Any) -> str:
    return digest(f"{field.full_name}={default_of(field)}")


def _text(source: bytes) -> str:
    return b"\n".join(source.splitlines()).decode("latin-1")


@cache
def known_digests() -> dict[str, set[str]]:
    """By fork, the digests of its functions, of their names and of its defaults. BVLC is first."""
    rows = map(str.split, TABLE.read_text().splitlines())
    return {fork: set(digests) for fork, *digests in rows}
