"""The functions in Caffe's C++ and the fields in its caffe.proto, and their digests.

A digest is blind to layout, comments, log lines and checks.
"""

import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

# Written by tools/digest_sources.py. Each line has a fork's name, and then its digests.
TABLE = Path(__file__).with_name("sources.txt")
SUFFIXES = (".cpp", ".cu", ".hpp")

_STRING_OR_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.S
)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\n)*.*")
_LOG_LINE = re.compile(r"\b(?:[DV]?LOG(?:_IF)?|D?CHECK(?:_[A-Z]{2})?)\s*\((?!FATAL)[^;]*;")
_NAME = re.compile(r"(?:(\w+)(?:<[\w, ]*>)?\s*::\s*)?(~?\w+)\s*(?:<[\w, ]*>\s*)?\(")
_MACRO_CALL = re.compile(r"\b[A-Z_]{4,}\([^()]*\)")
_MESSAGE_OR_FIELD = re.compile(
    r"\bmessage\s+(\w+)|\b(optional|required|repeated)\s+([\w.]+)\s+(\w+)\s*=\s*\d+"
    r"""(?:\s*\[\s*default\s*=\s*("[^"]*"|'[^']*'|[^\s,\]]+))?|([{}])"""
)


class Field(NamedTuple):
    message: str
    name: str
    type_name: str
    is_repeated: bool
    # As it is written, or empty.
    default: str

    @property
    def digests(self) -> tuple[str, str]:
        """Of its name, and of its name with its default."""
        name = f"{self.message}.{self.name}"
        default = "" if self.default in ("0", "false") else self.default.strip("\"'")
        return digest(name), digest(f"{name}={default}")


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
    text = _LOG_LINE.sub("", text)
    depth, start, name, owner = 0, 0, "", ""
    for mark in re.finditer("[{};]", text):
        if depth:
            depth += {"{": 1, "}": -1, ";": 0}[mark[0]]
            if not depth:
                yield Function(name, digest(name + text[start : mark.end()]))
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


def fields(source: bytes) -> Iterator[Field]:
    text = _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", _text(source))
    scopes, opening = [""], ""
    for message, label, kind, name, default, brace in _MESSAGE_OR_FIELD.findall(text):
        if name:
            yield Field(scopes[-1], name, kind.rpartition(".")[2], label == "repeated", default)
        elif brace == "{":
            scopes.append(opening)
        elif brace == "}" and len(scopes) > 1:
            scopes.pop()
        opening = message


def _text(source: bytes) -> str:
    return b"\n".join(source.splitlines()).decode("latin-1")


@cache
def known_digests() -> dict[str, set[str]]:
    """By fork, the digests of its functions and fields, and of their names. BVLC is first."""
    rows = map(str.split, TABLE.read_text().splitlines())
    return {fork: set(digests) for fork, *digests in rows}
