"""Writing Python. A user's text enters code only through `identifier` and `literal`."""

import keyword
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

_LONGEST_NAME = 48


class Source(str):
    """Text that is code already."""


def identifier(name: str, stand_in: str, reserved: Collection[str]) -> str:
    """Letters, digits and underscores, with a letter first. Not yet distinct from others."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    word = re.sub(r"\W+", "_", plain).strip("_")[:_LONGEST_NAME]
    if not word[:1].isalpha():
        word = f"{stand_in}_{word}".rstrip("_")
    return word + "_" if keyword.iskeyword(word) or word in reserved else word


def literal(value: Any) -> str:
    """A float gets the fewest digits that give the same float32, as in the prototxt."""
    match value:
        case Source():
            return str(value)
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case float():
            return repr(float(str(np.float32(value)))).removesuffix(".0")
        case tuple():
            return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
        case list():
            return f"[{', '.join(map(literal, value))}]"
    return ascii(value)


def call(function: str, *arguments: Any, **options: tuple[Any, Any]) -> Source:
    """Each option is a value and its default, and is left out if the two are equal."""
    named = [f"{name}={literal(v)}" for name, (v, default) in options.items() if v != default]
    return Source(f"{function}({', '.join([*map(literal, arguments), *named])})")


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" if line else "" for line in lines]
