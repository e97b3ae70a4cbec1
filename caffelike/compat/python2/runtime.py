"""What rewritten Python 2 code calls."""
# ruff: noqa: F401, UP029

import sys
from builtins import slice, str, type
from typing import Any

import numpy as np

from caffelike.compat import libraries
from caffelike.compat.arrays import Items, against_empty, get_item, set_item, with_numbers
from caffelike.compat.names import Names
from caffelike.compat.python2 import builtin, library, operators, ordering, records
from caffelike.compat.python2.builtin import constructor
from caffelike.compat.python2.ordering import Ordered
from caffelike.compat.python2.printing import print_statement
from caffelike.compat.python2.records import Fields
from caffelike.compat.python2.text import Bytes

VERSION = 2
names = Names(
    libraries.REMOVED | library.REMOVED,
    libraries.CHANGED | library.CHANGED | records.CHANGED,
    {**libraries.MOVED, **library.MOVED, "__builtin__": builtin.module},
)
attribute, import_module, import_from = names.attribute, names.import_module, names.import_from
builtin.module.__caffelike__ = sys.modules[__name__]


def exception(kind: Any, value: Any, traceback: Any = None) -> Any:
    """What `raise kind, value, traceback` raised."""
    if isinstance(kind, BaseException):
        value = kind
    elif not isinstance(value, kind):
        value = kind(*value if isinstance(value, tuple) else () if value is None else [value])
    return value.with_traceback(traceback)


def indexable(error: Any) -> Any:
    """An exception was a sequence of its arguments."""
    is_plain = isinstance(error, BaseException) and not hasattr(error, "__getitem__")
    return error.args if is_plain else error


def beside_none(value: Any) -> Any:
    """An array was unequal to None as a whole."""
    return True if isinstance(value, np.ndarray) else value


def as_string(value: Any) -> Any:
    """Bytes from a library, as in `datum.data == ""`, equalled the same text."""
    return Bytes(value) if isinstance(value, bytes) else value
