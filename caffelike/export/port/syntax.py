"""Writing Python. A user's text enters code only through `identifier` and `literal`."""

import io
import keyword
import math
import re
import tokenize
import unicodedata
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

_LONGEST_NAME = 48
LINE_LENGTH = 100


class Source(str):
    """Text that is code already."""


def identifier(name: str, stand_in: str, reserved: Collection[str]) -> str:
    """Letters, digits and underscores, with a letter first. Not yet distinct from others."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"\W+", "_", plain).strip("_")[:_LONGEST_NAME]
    if not word[:1].isalpha():
        word = f"{stand_in}_{word}".rstrip("_")
    return word + "_" if keyword.iskeyword(word) or word in reserved else word


def literal(value: Any, *, exact: bool = False) -> str:
    """Unless `exact`, a float gets the fewest digits of the same float32, as in the prototxt."""
    inner = partial(literal, exact=exact)
    match value:
        case Source():
            return str(value)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case float():
            text = repr(value) if exact else repr(float(str(np.float32(value)))).removesuffix(".0")
            return text.replace("e+", "e")
        case tuple():
            return f"({', '.join(map(inner, value))}{',' * (len(value) == 1)})"
        case list():
            return f"[{', '.join(map(inner, value))}]"
        case dict():
            return f"{{{', '.join(f'{inner(k)}: {inner(v)}' for k, v in value.items())}}}"
    text = ascii(value)
    return text if '"' in text else text.replace("'", '"')


def call(function: str, *arguments: Any, **options: tuple[Any, Any]) -> Source:
    """Each option is a value and its default, and is left out if the two are equal."""
    named = [f"{name}={literal(v)}" for name, (v, default) in options.items() if v != default]
    return Source(f"{function}({', '.join([*map(literal, arguments), *named])})")


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]


def wrapped(text: str) -> str:
    """In a line that is too long, each item of the last call or list gets a line of its own.

    The comma after the last item makes `ruff format` leave the lines so.
    """
    return "\n".join(map(_wrapped_line, text.split("\n")))


def _wrapped_line(line: str) -> str:
    brackets = _outer_brackets(line) if len(line) > LINE_LENGTH else []
    if not brackets:
        return line
    code = line.lstrip()
    indent, cuts = line.removesuffix(code), brackets[0 if code.startswith("def ") else -1]
    items = filter(None, (line[start + 1 : end].strip() for start, end in pairwise(cuts)))
    inner = [_wrapped_line(f"{indent}    {item},") for item in items]
    return "\n".join([line[: cuts[0] + 1], *inner, indent + line[cuts[-1] :]])


def _outer_brackets(line: str) -> list[list[int]]:
    """For each pair that holds something: the columns of the brackets and of the commas between."""
    pairs: list[list[int]] = []
    depth = 0
    for token in tokenize.generate_tokens(io.StringIO(line).readline):
        if token.string in ("(", "[", "{"):
            pairs += [] if depth else [[token.start[1]]]
            depth += 1
        elif depth == 1 and token.string in (",", ")", "]", "}"):
            pairs[-1].append(token.start[1])
        depth -= token.string in (")", "]", "}")
    return [cuts for cuts in pairs if cuts[-1] > cuts[0] + 1]
