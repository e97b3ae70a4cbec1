"""How Python 2 and NumPy 1.11 wrote values out."""

import re
import sys
from functools import lru_cache
from typing import Any

import numpy as np

from caffelike.compat import arrays
from caffelike.compat.python2 import files
from caffelike.compat.python2.text import as_bytes, as_text, decode

_CONVERSION = re.compile(r"%(?:\(([^)]*)\))?([-#0 +]*(?:\*|\d*)(?:\.(?:\*|\d*))?)[hlL]?(.)", re.S)
_HAS_PRECISION = re.compile(r"[.a-zA-Z%]\d*$")
_BRACKETS: dict[type, str] = {list: "[]", tuple: "()", dict: "{}"}


def to_str(value: Any = "", *encoding: str, **keywords: str) -> Any:
    """Both `str` and `unicode`."""
    kind: Any = type(value)
    if encoding or keywords:
        return decode(value, *encoding, **keywords)
    if kind is str or kind is int:
        return str(value)
    if kind is float or kind is np.float64:
        return _float(value)
    if kind.__str__ is BaseException.__str__ and len(value.args) == 1:
        return to_str(value.args[0])
    if kind is np.ndarray and not value.ndim:  # Such as a loss.
        return to_str(value.item())
    if isinstance(value, bytes | bytearray):
        return as_text(bytes(value))
    if kind in (*_BRACKETS, set, frozenset, type):
        return to_repr(value)
    with np.printoptions(legacy="1.13"):
        return str(value)


def to_unicode(value: Any = "", *encoding: str, **keywords: str) -> Any:
    own = getattr(value, "__unicode__", None)
    return own() if own else to_str(value, *encoding, **keywords)


def _float(value: float) -> str:
    """Twelve digits. A number that would leave none for ".0" gets an exponent."""
    return format(float(value), ".12")


def to_repr(value: Any) -> str:
    with np.printoptions(legacy="1.13"):
        return _repr(value, ())


def _repr(value: Any, outer: tuple[int, ...]) -> str:
    kind = type(value)
    if kind is int:
        return repr(value) if -sys.maxsize - 1 <= value <= sys.maxsize else f"{value}L"
    if kind is bytes or (kind is str and not value.isascii()):
        return repr(as_bytes(value))[1:]
    if kind is set or kind is frozenset:
        return f"{kind.__name__}({_repr(list(value), outer)})"
    if kind is type and value.__module__ == "builtins":
        return (
            f"<type '{'exceptions.' if issubclass(value, BaseException) else ''}{value.__name__}'>"
        )
    if kind not in _BRACKETS:
        return repr(value)
    inner = (*outer, id(value))
    if id(value) in outer:
        parts = ["..."]
    elif kind is dict:
        parts = [f"{_repr(key, inner)}: {_repr(each, inner)}" for key, each in value.items()]
    else:
        parts = [_repr(each, inner) for each in value]
    comma = "," if kind is tuple and len(value) == 1 else ""
    return (", ".join(parts) + comma).join(_BRACKETS[kind])


def print_statement(*values: Any, end: str = "\n", file: Any = None) -> None:
    """`end` is a space where the statement ended in a comma."""
    stream = sys.stdout if file is None else file
    for value in values:
        text = to_str(value)
        if getattr(stream, "softspace", 0):
            files.set_softspace(stream, False)
            files.write(stream.write, " ")
        files.write(stream.write, text)
        ends_line = isinstance(value, str | bytes) and text[-1:] in tuple("\t\n\v\f\r")
        files.set_softspace(stream, not ends_line)
    if end == "\n":
        files.write(stream.write, "\n")
        files.set_softspace(stream, False)


def print_function(
    *values: Any, sep: Any = None, end: Any = None, file: Any = None, flush: bool = False
) -> None:
    stream = sys.stdout if file is None else file
    text = (" " if sep is None else as_text(sep)).join(map(to_str, values))
    files.write(stream.write, text + ("\n" if end is None else as_text(end)))
    if flush:
        stream.flush()


@lru_cache(1000)
def _kinds_as_today(template: str) -> set[type]:
    """The types of value that Python 3 puts into this template as Python 2 did."""
    conversions = {kind for _, _, kind in _CONVERSION.findall(template)}
    if "r" in conversions:
        return set()
    return {str, int} if conversions & set("soxX") else {str, int, float, np.float32, np.float64}


def percent(template: str, values: Any) -> Any:
    """`template % values`. Each value is prepared, and Python 3 does the rest."""
    given = list(values) if isinstance(values, tuple) else [values]
    kinds = set(map(type, given))
    if kinds <= _kinds_as_today(template):
        return template % values
    prepared: list[Any] = []

    def prepare(match: re.Match[str]) -> str:
        key, flags, kind = match.groups()
        if kind == "%":
            return "%%"
        for _ in range(flags.count("*") + (key is None)):
            if not given:
                raise TypeError("not enough arguments for format string")
            prepared.append(given.pop(0))
        value = prepared.pop() if key is None else values[key]
        if kind in "sr":
            prepared.append(to_str(value) if kind == "s" else to_repr(value))
            return f"%{flags}s"
        value = arrays.number(value)
        prepared.append(arrays.whole(value) if kind in "oxX" else value)
        return f"%{flags}{kind}"

    text = _CONVERSION.sub(prepare, template)
    is_mapping = hasattr(values, "__getitem__") and not isinstance(values, tuple | str | bytes)
    return text % (*prepared, *([] if is_mapping else given))


def format_value(value: Any, spec: str = "") -> str:
    value = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
    if isinstance(value, float | np.floating) and not (spec and _HAS_PRECISION.search(spec)):
        return format(float(value), spec + ".12")
    kind: Any = type(value)
    if isinstance(value, bytes | np.ndarray) or kind.__format__ is object.__format__:
        return format(to_str(value), spec)
    return format(value, spec)


class _Field:
    """An argument of `str.format`."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    def __getattr__(self, name: str) -> Any:
        return _field(getattr(self._value, name))

    def __getitem__(self, index: Any) -> Any:
        return _field(self._value[index])

    def __format__(self, spec: str) -> str:
        return format_value(self._value, spec)

    def __str__(self) -> str:
        return str(to_str(self._value))

    def __repr__(self) -> str:
        return to_repr(self._value)


def _field(value: Any) -> Any:
    return value if type(value) is str or type(value) is int else _Field(value)


def format_method(method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    return method(*map(_field, arguments), **{key: _field(each) for key, each in keywords.items()})
