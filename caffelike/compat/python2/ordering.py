"""Python 2 could order any two values: None first, then numbers, then the rest by type name."""

import operator
from collections.abc import Callable, Iterable
from functools import cmp_to_key
from numbers import Number
from typing import Any

import numpy as np

from caffelike.compat.python2.text import as_bytes


def cmp(a: Any, b: Any) -> int:
    try:
        return 0 if a is b or a == b else -1 if a < b else 1
    except TypeError:
        return _cmp_unlike(a, b)


def _cmp_unlike(a: Any, b: Any) -> int:
    if _rank(a) != _rank(b):
        return cmp(_rank(a), _rank(b))
    if isinstance(a, str | bytes):
        return cmp(as_bytes(a), as_bytes(b))
    if isinstance(a, list | tuple):
        return next(filter(None, map(cmp, a, b)), cmp(len(a), len(b)))
    if isinstance(a, dict):
        return cmp(len(a), len(b)) or cmp(sorted_(a.items()), sorted_(b.items()))
    if isinstance(a, complex) or isinstance(b, complex):
        raise TypeError("no ordering relation is defined for complex numbers")
    return cmp(id(a), id(b))


def _rank(value: Any) -> tuple[int, str]:
    if value is None or isinstance(value, Number | np.bool_):
        return int(value is not None), ""
    kind = next((each for each in (list, tuple, dict) if isinstance(value, each)), type(value))
    return 2, "str" if isinstance(value, str | bytes) else kind.__name__


def _comparison(holds: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compare(a: Any, b: Any) -> Any:
        try:
            return holds(a, b)
        except TypeError:
            if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
                return np.vectorize(compare, [bool])(a, b)
        return holds(_cmp_unlike(a, b), 0)

    return compare


lt, le, gt, ge = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))


class Ordered:
    """An operand in a chain of comparisons, or a key to sort by."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: "Ordered") -> Any:
        return lt(self.value, other.value)

    def __le__(self, other: "Ordered") -> Any:
        return le(self.value, other.value)

    def __gt__(self, other: "Ordered") -> Any:
        return gt(self.value, other.value)

    def __ge__(self, other: "Ordered") -> Any:
        return ge(self.value, other.value)


def sorted_(values: Iterable[Any], cmp: Any = None, key: Any = None, reverse: Any = False) -> Any:
    values = list(values)
    keys = values if key is None else list(map(key, values))
    if cmp is None:
        try:
            return _by(keys, values, bool(reverse))
        except TypeError:
            pass
    return _by(list(map(cmp_to_key(cmp) if cmp else Ordered, keys)), values, bool(reverse))


def _by(keys: list[Any], values: list[Any], reverse: bool) -> list[Any]:
    if keys is values:
        return sorted(values, reverse=reverse)
    return [values[i] for i in sorted(range(len(keys)), key=keys.__getitem__, reverse=reverse)]


def sort(method: Any, *arguments: Any, **keywords: Any) -> None:
    method.__self__[:] = sorted_(method.__self__, *arguments, **keywords)


def _extreme(choose: Any, values: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    candidates = list(values[0]) if len(values) == 1 else values
    try:
        return choose(candidates, **keywords)
    except TypeError:
        key = keywords.pop("key", lambda value: value)
    return choose(candidates, key=lambda value: Ordered(key(value)), **keywords)


def max_(*values: Any, **keywords: Any) -> Any:
    return _extreme(max, values, keywords)


def min_(*values: Any, **keywords: Any) -> Any:
    return _extreme(min, values, keywords)
