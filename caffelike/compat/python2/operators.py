"""Python 2's arithmetic, with NumPy 1's choice of the result's type."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from caffelike.compat.python2 import printing
from caffelike.compat.python2.text import as_binary, as_bytes

Operator = Callable[[Any, Any], Any]

_PLAIN = frozenset((int, float, str, list, tuple))
_KINDS = {"b": 0, "u": 1, "i": 1, "f": 2}
_SCALARS: dict[type, np.dtype[Any]] = {np.dtype(c).type: np.dtype(c) for c in "?bhilqBHILQefd"}
_SCALARS |= {bool: np.dtype(bool), int: np.dtype(int), float: np.dtype(float)}


def promote(a: Any, b: Any) -> tuple[Any, Any]:
    """Cast the scalars so that today's NumPy gives the type that NumPy 1 gave.

    A pixel plus 1 was an int64, where it now wraps round, and an array of bytes times 256 was wide
    enough for 256.
    """
    a = a[()] if type(a) is np.ndarray and not a.ndim else a
    b = b[()] if type(b) is np.ndarray and not b.ndim else b
    a_type, b_type = _SCALARS.get(type(a)), _SCALARS.get(type(b))
    try:
        if a_type is not None and b_type is not None:
            if isinstance(a, np.generic) or isinstance(b, np.generic):
                common = _common(a_type, b_type)
                return common(a), common(b)
        elif b_type is not None and isinstance(a, np.ndarray):
            return a, _beside(a, b, b_type)
        elif a_type is not None and isinstance(b, np.ndarray):
            return _beside(b, a, a_type), b
    except OverflowError:  # A long.
        return tuple(each.item() if isinstance(each, np.generic) else each for each in (a, b))
    if isinstance(a, bytes) or isinstance(b, bytes):
        return as_binary(a), as_binary(b)
    return a, b


@cache
def _common(a: np.dtype[Any], b: np.dtype[Any]) -> Any:
    return np.promote_types(a, b).type


def _beside(array: Any, scalar: Any, own: np.dtype[Any]) -> Any:
    """Beside an array of its kind or a higher one, a scalar counted by its value."""
    kind = array.dtype.kind
    if kind not in _KINDS or (kind == "f" and type(scalar) in _PLAIN and -128 < scalar < 128):
        return scalar
    if _KINDS[own.kind] <= _KINDS[kind]:
        is_signed = kind == "i" and own.kind != "b" and scalar >= 0
        own = np.min_scalar_type(-int(scalar) - 1 if is_signed else scalar)
    return _common(array.dtype, own)(scalar)


def _is_integer(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        return np.asarray(value).dtype.kind in "biu"
    return isinstance(value, int)


def _divide(a: Any, b: Any) -> Any:
    if _is_integer(a) and _is_integer(b):
        return a // b
    for owner, other, name in ((a, b, "__div__"), (b, a, "__rdiv__")):
        method = getattr(type(owner), name, None)
        if method and _is_classic(owner) and (found := method(owner, other)) is not NotImplemented:
            return found
    return a / b


def _is_classic(owner: Any) -> bool:
    return hasattr(type(owner), "__python2__")


def _divide_in_place(a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray):
        is_whole = _is_integer(a) and _is_integer(b)
        return (np.floor_divide if is_whole else np.true_divide)(a, b, out=a)
    return a.__idiv__(b) if _is_classic(a) and hasattr(a, "__idiv__") else _divide(a, b)


def _binary(operation: Operator) -> Operator:
    def apply(a: Any, b: Any) -> Any:
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return operation(a, b)
        return operation(*promote(a, b))

    return apply


def _in_place(operation: Operator, plain: Operator) -> Operator:
    def apply(a: Any, b: Any) -> Any:
        if type(a) in _PLAIN and type(b) in _PLAIN:
            return operation(a, b)
        if type(a) is bytearray:
            return operation(a, as_bytes(b))
        try:
            left, right = promote(a, b)
            return operation(a if isinstance(a, np.ndarray) else left, right)
        except TypeError as error:
            if not isinstance(a, np.ndarray) or "same_kind" not in str(error):
                raise
        a[...] = plain(a, b)  # Until NumPy 1.10, the result was cast whatever it lost.
        return a

    return apply


def div(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        return a // b
    return a / b if type(a) is float and type(b) in _PLAIN else _divide(*promote(a, b))


def _subtract(a: Any, b: Any) -> Any:
    try:
        return a - b
    except TypeError as error:
        if "boolean subtract" not in str(error):
            raise
    return a ^ b


add, mul, truediv = _binary(operator.add), _binary(operator.mul), _binary(operator.truediv)
floordiv, pow, lshift = _binary(operator.floordiv), _binary(operator.pow), _binary(operator.lshift)
or_, and_, sub = _binary(operator.or_), _binary(operator.and_), _binary(_subtract)
_mod = _binary(operator.mod)


def mod(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        return a % b
    return printing.percent(a, b) if isinstance(a, str) else _mod(a, b)


def imod(a: Any, b: Any) -> Any:
    return printing.percent(a, b) if isinstance(a, str) else _imod(a, b)


_imod = _in_place(operator.imod, _mod)
iadd, isub = _in_place(operator.iadd, add), _in_place(operator.isub, sub)
imul, ipow = _in_place(operator.imul, mul), _in_place(operator.ipow, pow)
idiv, itruediv = _in_place(_divide_in_place, div), _in_place(operator.itruediv, truediv)
ifloordiv, ilshift = _in_place(operator.ifloordiv, floordiv), _in_place(operator.ilshift, lshift)
ior_, iand_ = _in_place(operator.ior, or_), _in_place(operator.iand, and_)
