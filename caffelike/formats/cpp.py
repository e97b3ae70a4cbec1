"""Digests of the functions in a C++ source, which are blind to layout, comments and log lines."""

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


class Function(NamedTuple):
    name: str
    digest: str


def digest(text: str) -> str:
    return f"{zlib.crc32(''.join(text.split()).encode()):08x}"


def functions(source: bytes) -> Iterator[Function]:
    """Methods are named with their class, also where they are defined inside it."""
    text = b"\n".join(source.splitlines()).decode("latin-1")
    # A string stays in the digest, but its braces and semicolons must not count as code.
    text = _STRING_OR_COMMENT.sub(lambda found: digest(found[1]) if found[1] else " ", text)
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


@cache
def known_digests() -> dict[str, set[str]]:
    """By fork, those of its functions and their names. BVLC's come first, and are not repeated."""
    rows = map(str.split, TABLE.read_text().splitlines())
    return {fork: set(digests) for fork, *digests in rows}
