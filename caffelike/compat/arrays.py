"""NumPy 1.11's ways: floats as indices and sizes, and an array of one element as a number.

Only what today's NumPy refuses is changed, so code that works today is not affected.
"""

from collections.abc import Callable
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np

from caffelike.compat.names import rows


def number(value: Any) -> Any:
    is_single = isinstance(value, np.ndarray) and value.size == 1 and value.ndim > 0
    return np.asarray(value).flat[0] if is_single else value


def whole(value: Any) -> Any:
    """A size or a shape, with its floats cut to integers."""
    if type(value) is int:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return value.astype(int)
    if type(value) in (tuple, list):
        return type(value)(whole(number(each)) for each in value)
    return int(value) if isinstance(value, float | np.floating) else value


def get_item(owner: Any, index: Any) -> Any:
    try:
        return owner[index]
    except (IndexError, TypeError, ValueError):
        if not _is_sequence(owner):
            raise
    return owner[_former_index(owner, index)]


def set_item(value: Any, owner: Any, index: Any) -> None:
    try:
        owner[index] = value
        return
    except (IndexError, OverflowError, TypeError, ValueError):
        if not _is_sequence(owner):
            raise
    if isinstance(owner, np.ndarray):
        # An integer that did not fit, such as -1 for a byte, wrapped round.
        is_wrapped = isinstance(value, int) and owner.dtype.kind in "iu"
        value = np.int64(value).astype(owner.dtype) if is_wrapped else number(value)
    owner[_former_index(owner, index)] = value


class Items:
    """Stands for `owner` in the target of an assignment."""

    __slots__ = ("owner",)

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, index: Any) -> Any:
        return get_item(self.owner, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        set_item(value, self.owner, index)


def _is_sequence(owner: Any) -> bool:
    return isinstance(owner, np.ndarray) or type(owner) in (list, tuple, str)


def _former_index(owner: Any, index: Any) -> Any:
    if not isinstance(owner, np.ndarray):  # Python's own sequences never took floats.
        return _on_slice(number, index) if isinstance(index, slice) else number(index)
    if isinstance(index, list) and any(isinstance(each, slice | None) for each in index):
        index = tuple(index)
    return tuple(map(_former_axis, index)) if isinstance(index, tuple) else _former_axis(index)


def _former_axis(index: Any) -> Any:
    if isinstance(index, slice):
        return _on_slice(lambda bound: whole(number(bound)), index)
    # An array of floats was never an index, unless it was empty.
    return index if isinstance(index, np.ndarray) and index.size and index.ndim else whole(index)


def _on_slice(convert: Callable[[Any], Any], index: slice) -> slice:
    return slice(convert(index.start), convert(index.stop), convert(index.step))


def with_numbers(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function that takes numbers, such as `float` or `math.exp`."""
    try:
        return function(*arguments, **keywords)
    except TypeError:
        if all(number(each) is each for each in arguments):
            raise
    return function(*map(number, arguments), **keywords)


def percent(left: Any, right: Any) -> Any:
    try:
        return left % right
    except TypeError:
        if not isinstance(left, str):
            raise
    if isinstance(right, dict):
        return left % {key: number(value) for key, value in right.items()}
    return left % (tuple(map(number, right)) if isinstance(right, tuple) else number(right))


def against_empty(value: Any, is_equal: bool) -> Any:
    """`value == []` or `value != []`.

    An array that could not be broadcast was just unequal, and an empty result was false.
    """
    if isinstance(value, np.ndarray):
        return not is_equal and value.shape[-1:] not in ((), (0,), (1,))
    return value == [] if is_equal else value != []


def with_sizes(*places: int | str) -> Callable[..., Any]:
    """For a function that has integers at these positions and keywords, or else everywhere."""
    return partial(_call_with_sizes, places)


def _call_with_sizes(
    places: tuple[int | str, ...], function: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    if keywords or not _has_only_ints(arguments):
        arguments = tuple(_size_at(places, *each) for each in enumerate(arguments))
        keywords = {key: _size_at(places, key, value) for key, value in keywords.items()}
    return function(*arguments, **keywords)


def _size_at(places: tuple[int | str, ...], place: int | str, value: Any) -> Any:
    is_size = place in places or not places
    return whole(number(value)) if is_size and not _has_only_ints([value]) else value


def _has_only_ints(values: Any) -> bool:
    for each in values:
        if type(each) is not int and not (type(each) is tuple and _has_only_ints(each)):
            return False
    return True


def _stack(function: Callable[..., Any], arrays: Any, *others: Any, **keywords: Any) -> Any:
    """They took a generator, or the values of a dictionary."""
    return function(arrays if hasattr(arrays, "__getitem__") else list(arrays), *others, **keywords)


def _reshape(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if "newshape" in keywords:
        arguments = (*arguments, keywords.pop("newshape"))
    return _call_with_sizes((1, "shape"), function, *arguments, **keywords)


def _array(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if keywords.get("copy") is False:  # It meant "only if needed".
        keywords["copy"] = None
    try:
        return function(*arguments, **keywords)
    except OverflowError:  # An integer that did not fit wrapped round.
        dtype = keywords.get("dtype", arguments[1] if len(arguments) > 1 else None)
        return function(arguments[0], np.int64).astype(dtype)
    except ValueError as error:
        if "inhomogeneous" not in str(error) or not arguments:
            raise
    if len(arguments) == 1 and not keywords:
        return function(*arguments, dtype=object)
    return function(_numbers(arguments[0]), *arguments[1:], **keywords)


def _numbers(nested: Any) -> Any:
    return list(map(_numbers, nested)) if isinstance(nested, list | tuple) else number(nested)


def _set_element(array: Any, *arguments: Any) -> None:
    *index, value = arguments
    if len(index) == 1 and not isinstance(index[0], tuple):
        array.flat[index[0]] = value
    else:
        array[index[0] if len(index) == 1 else tuple(index)] = value


def _sum(function: Callable[..., Any], a: Any, *others: Any, **keywords: Any) -> Any:
    return sum(a) if isinstance(a, GeneratorType) else function(a, *others, **keywords)


REMOVED: dict[str, Any] = {
    "numpy:ndarray.tostring": np.ndarray.tobytes,
    "numpy:generic.tostring": lambda scalar: scalar.tobytes(),
    "numpy:ndarray.ptp": lambda *arguments, **keywords: np.ptp(*arguments, **keywords),
    "numpy:ndarray.itemset": _set_element,
    "numpy:ndarray.newbyteorder": lambda array, to="S": array.view(array.dtype.newbyteorder(to)),
    "numpy.asfarray": lambda array, dtype=float: np.asarray(array, dtype),
    "numpy.in1d": lambda *arguments, **keywords: np.isin(*arguments, **keywords).ravel(),
    "numpy.math": "math",
    "numpy.rank": np.ndim,
    "numpy.trapz": np.trapezoid,
    "numpy.unicode": str,
    "numpy.VisibleDeprecationWarning": np.exceptions.VisibleDeprecationWarning,
    "numpy.lib.pad": np.pad,
}
_RANDOM = {
    **dict.fromkeys(("rand", "randn", "random", "random_sample"), with_sizes()),
    **dict.fromkeys(("normal", "randint", "uniform"), with_sizes(2, "size")),
    "choice": with_sizes(1, "size"),
}
CHANGED: dict[str, Callable[..., Any]] = {
    **{f"numpy.random.{name}": row for name, row in _RANDOM.items()},
    **{f"numpy.random:RandomState.{name}": row for name, row in _RANDOM.items()},
    **rows("numpy", "array_split delete", with_sizes(1)),
    **rows("numpy", "zeros ones empty full identity", with_sizes(0, "shape", "n")),
    **rows("numpy", "tile repeat resize roll pad", with_sizes(1, "reps", "repeats", "pad_width")),
    **rows("numpy", "hstack vstack dstack column_stack stack concatenate", _stack),
    **rows("numpy:ndarray", "reshape repeat", with_sizes()),
    **rows("numpy:generic", "reshape", with_sizes()),
    **rows("math", "ceil cos exp fabs floor isinf isnan log log10 pow sin sqrt", with_numbers),
    "numpy.array": _array,
    "numpy.eye": with_sizes(0, 1, "N", "M"),
    "numpy.fromfile": with_sizes(2, "count"),
    "numpy.sum": _sum,
    "numpy.linspace": with_sizes(2, "num"),
    "numpy.reshape": _reshape,
}
