"""Python 2's built-in functions. Translated code has `module` in place of `builtins`."""

import ast
import builtins
import functools
import importlib
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from caffelike.compat import arrays
from caffelike.compat.python2 import classes, files, operators, ordering, printing
from caffelike.compat.python2.text import Bytes, as_bytes, as_text
from caffelike.compat.syntax import futures_in


def _range(*bounds: Any) -> list[int]:
    return list(_xrange(*bounds))


def _xrange(*bounds: Any) -> range:
    """Only Python's own float was refused."""
    if any(isinstance(each, float) for each in bounds):
        raise TypeError("integer argument expected, got float")
    return range(*map(arrays.whole, bounds))


def _map(function: Any, *sequences: Iterable[Any]) -> list[Any]:
    function = {id(str): printing.to_str}.get(id(function), function)
    if function is float or function is int:
        function = functools.partial(arrays.with_numbers, function)
    if len(sequences) == 1:
        # Unlike list(map()), this lets a StopIteration through.
        return list(sequences[0]) if function is None else [function(x) for x in sequences[0]]
    rows = itertools.zip_longest(*sequences)
    return list(rows if function is None else itertools.starmap(function, rows))


def _filter(function: Any, values: Iterable[Any]) -> Any:
    kept = list(filter(function, values))
    if isinstance(values, str | Bytes):
        return values[:0].join(kept)
    return tuple(kept) if isinstance(values, tuple) else kept


def _zip(*sequences: Iterable[Any]) -> list[tuple[Any, ...]]:
    return list(zip(*sequences, strict=False))


def _round(number: Any, ndigits: int = 0) -> float:
    """A half goes away from zero, and the result is a float."""
    if isinstance(number, str | bytes):
        raise TypeError("a float is required")
    value = float(number)
    if not math.isfinite(value) or abs(ndigits) > 330:
        return round(value, ndigits)
    unit = Decimal(1).scaleb(-int(ndigits))
    return float(Decimal(value).quantize(unit, ROUND_HALF_UP, Context(700)))


def _sum(values: Iterable[Any], start: Any = 0) -> Any:
    """Plain additions: Python 3.12 compensates for rounding, and pixels now wrap round."""
    values = list(values)
    is_plain = {type(start), *map(type, values)} <= {bool, int, float}
    return functools.reduce(operator.add if is_plain else operators.add, values, start)


def _chr(code: int) -> Any:
    return chr(code) if 0 <= code < 128 else Bytes([code])


def _ord(character: Any) -> int:
    """An item of a library's bytes is a number already."""
    if isinstance(character, int):
        return character
    code = ord(character)
    return code - 0xDC00 if 0xDC80 <= code <= 0xDCFF else code


def _oct(number: int) -> str:
    return oct(number).replace("0o0", "0").replace("0o", "0")


def _isinstance(value: Any, kinds: Any) -> bool:
    """Binary data was a `str`, and NumPy's int64 an `int`."""
    kind = type(value)
    return isinstance(value, kinds) or (kind in _ALSO and isinstance(_ALSO[kind], kinds))


def _getattr(owner: Any, name: str, *default: Any) -> Any:
    try:
        if name == "__iter__" and isinstance(owner, str | bytes):
            raise AttributeError("'str' object has no attribute '__iter__'")
        return module.__caffelike__.attribute(owner, as_text(name))
    except AttributeError:
        if not default:
            raise
    return default[0]


def _hasattr(owner: Any, name: str) -> bool:
    with suppress(Exception):
        _getattr(owner, name)
        return True
    return False


def _raw_input(prompt: Any = "") -> Any:
    return as_text(input(printing.to_str(prompt)))


def _input(prompt: Any = "") -> Any:
    return _run(_raw_input(prompt), "eval", sys._getframe(1))


def _eval(source: Any, *namespaces: Any) -> Any:
    with suppress(Exception):  # Most are data, which needs no translation.
        if not {"\\", "b"} & set(source):
            return ast.literal_eval(source)
    return _run(source, "eval", sys._getframe(1), *namespaces)


def _exec(source: Any, *namespaces: Any) -> None:
    if isinstance(source, files.File):
        source = source.read()
    _run(source, "exec", sys._getframe(1), *namespaces)


def _execfile(path: str, *namespaces: Any) -> None:
    _run(_compile(Path(path).read_bytes(), path, "exec"), "exec", sys._getframe(1), *namespaces)


def _run(source: Any, mode: str, caller: FrameType, outer: Any = None, inner: Any = None) -> Any:
    if outer is None:
        outer, inner = caller.f_globals, caller.f_locals if inner is None else inner
    if not isinstance(source, CodeType):
        source = as_text(source).strip() if mode == "eval" else as_text(source)
        source = _translate(source, "<string>", mode, futures_in(caller.f_globals))
    if outer.get("__builtins__") in (None, builtins, vars(builtins)):
        outer["__builtins__"] = vars(module)
    if outer["__builtins__"] not in (module, vars(module)):
        outer["__caffelike__"] = module.__caffelike__
    return eval(source, outer, inner)


def _compile(source: Any, filename: str, mode: str, *flags: int, **keywords: Any) -> Any:
    if any(flags) or keywords or not isinstance(source, str | bytes):
        return compile(source, filename, mode, *flags, **keywords)
    return _translate(source, filename, mode, ())


@functools.lru_cache(1000)
def _translate(source: str | bytes, filename: str, mode: str, futures: tuple[str, ...]) -> CodeType:
    from caffelike.compat.python2.rewrite import translate

    return translate(source, filename, mode, futures)


def _reload(old: ModuleType) -> ModuleType:
    """`reload(sys)` was only a way to get `setdefaultencoding`."""
    return old if old is sys else importlib.reload(old)


def _apply(function: Callable[..., Any], arguments: Any = (), keywords: Any = None) -> Any:
    return function(*arguments, **(keywords or {}))


def _buffer(data: Any, offset: int = 0, size: int | None = None) -> Bytes:
    data = data.tobytes() if isinstance(data, np.ndarray) else bytes(as_bytes(data))
    return Bytes(data[offset:][:size])


def _to_bytes(value: Any = "", *encoding: str) -> Bytes:
    if isinstance(value, bytes | bytearray) or encoding:
        return Bytes(value, *encoding)
    return Bytes(as_bytes(printing.to_str(value)))


def _to_bytearray(value: Any = b"", *encoding: str) -> bytearray:
    return bytearray(value if encoding else as_bytes(value), *encoding)


def _to_int(value: Any = 0, *base: Any, **keywords: Any) -> Any:
    if isinstance(value, str | bytes):
        text = as_text(value).strip()
        value = text[:-1] if text[-1:] in ("l", "L") and not base else text
    return int(arrays.number(value), *base, **keywords)


# These names must stay the types themselves, so only a call of one is sent elsewhere.
CONSTRUCTORS: dict[str, tuple[type, Callable[..., Any]]] = {
    "str": (str, printing.to_str),
    "unicode": (str, printing.to_unicode),
    "bytes": (bytes, _to_bytes),
    "bytearray": (bytearray, _to_bytearray),
    "long": (int, _to_int),
}
_ALSO: dict[type, object] = {Bytes: "", np.bytes_: "", np.int64: 0}


def constructor(name: str, found: Any) -> Any:
    kind, former = CONSTRUCTORS[name]
    return former if found is kind else found


module: Any = ModuleType("__builtin__")
vars(module).update(
    vars(builtins),
    __name__="__builtin__",
    __build_class__=classes.build_class,
    StandardError=Exception,
    apply=_apply,
    basestring=(str, bytes),
    buffer=_buffer,
    chr=_chr,
    cmp=ordering.cmp,
    compile=_compile,
    eval=_eval,
    exec=_exec,
    execfile=_execfile,
    file=files.File,
    filter=_filter,
    format=printing.format_value,
    getattr=_getattr,
    hasattr=_hasattr,
    input=_input,
    intern=sys.intern,
    isinstance=_isinstance,
    long=int,
    map=_map,
    max=ordering.max_,
    min=ordering.min_,
    oct=_oct,
    open=files.open_file,
    ord=_ord,
    print=printing.print_function,
    range=_range,
    raw_input=_raw_input,
    reduce=functools.reduce,
    reload=_reload,
    repr=printing.to_repr,
    round=_round,
    sorted=ordering.sorted_,
    sum=_sum,
    unichr=chr,
    unicode=str,
    xrange=_xrange,
    zip=_zip,
)
