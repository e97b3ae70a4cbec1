"""The special methods of Python 2's classes, under the names that Python 3 calls."""

import builtins
import operator
from collections.abc import Callable
from typing import Any

_RENAMED = {
    "__bool__": "__nonzero__",
    "__next__": "next",
    "__truediv__": "__div__",
    "__rtruediv__": "__rdiv__",
    "__itruediv__": "__idiv__",
}


def build_class(*arguments: Any, **keywords: Any) -> Any:
    made: Any = builtins.__build_class__(*arguments, **keywords)
    if not hasattr(made, "__mro__"):  # A metaclass can return anything.
        return made
    own = vars(made)
    added: dict[str, Any] = {"__python2__": True}
    added |= {new: own[old] for new, old in _RENAMED.items() if callable(own.get(old))}
    if "__cmp__" in own:
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            added[name] = _by_cmp(getattr(operator, name))
    for name, value in added.items():
        if name not in own:
            setattr(made, name, value)
    if "__getslice__" in own:
        made.__getitem__ = _slicing(getattr(made, "__getitem__", None))
    if "__eq__" in own and own.get("__hash__", 0) is None:  # Python 3 has just removed it.
        made.__hash__ = made.__mro__[1].__hash__
    return made


def _by_cmp(holds: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def compare(self: Any, other: Any) -> Any:
        order = self.__cmp__(other)
        return order if order is NotImplemented else holds(order, 0)

    return compare


def _slicing(get_item: Any) -> Callable[[Any, Any], Any]:
    def get(self: Any, index: Any) -> Any:
        if not isinstance(index, slice) or index.step is not None:
            return get_item(self, index)
        bounds = index.start or 0, 2**63 - 1 if index.stop is None else index.stop
        return self.__getslice__(*(each + len(self) if each < 0 else each for each in bounds))

    return get
