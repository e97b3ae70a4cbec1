"""Reading Python 2's pickles, whose strings may be text, binary data or an array's memory."""

import codecs
import io
import pickle
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from caffelike.compat.python2.text import as_binary, as_bytes, as_str

# NumPy needs Latin-1. This codec is that, and notes which strings were bytes.
_CODEC = "caffelike_python2_str"
_loading = threading.local()


def _decode(data: Any, errors: str = "strict") -> tuple[str, int]:
    text = str(data, "latin-1")
    if not text.isascii():
        _loading.strings[id(text)] = text
    return text, len(data)


_INFO = codecs.CodecInfo(codecs.latin_1_encode, _decode, name=_CODEC)
codecs.register(lambda name: _INFO if name == _CODEC else None)


def load(function: Any, file: Any, **keywords: Any) -> Any:
    keywords.setdefault("encoding", _CODEC)
    _loading.strings = {}
    try:
        stream = file.buffer if isinstance(file, io.TextIOWrapper) else file
        return _restore(pickle.load(stream, **keywords), _loading.strings, {})
    finally:
        _loading.strings = {}


def loads(function: Any, data: Any, **keywords: Any) -> Any:
    return load(function, io.BytesIO(as_bytes(data)), **keywords)


def _restore(value: Any, strings: dict[int, str], seen: dict[int, Any]) -> Any:
    """Turn those strings into what the project would have got from a file."""
    kind = type(value)
    if kind is str:
        return as_str(value.encode("latin-1")) if id(value) in strings else value
    if kind is int or kind is float or kind is bytes:
        return as_binary(value)
    if id(value) in seen:
        return seen[id(value)][1]
    seen[id(value)] = value, value
    if kind in (tuple, set, frozenset):
        seen[id(value)] = value, kind(_restore(each, strings, seen) for each in value)
    elif isinstance(value, list):
        value[:] = [_restore(each, strings, seen) for each in value]
    elif isinstance(value, dict):
        items = [[_restore(each, strings, seen) for each in item] for item in value.items()]
        if any(value.get(key, seen) is not each for key, each in items):
            value.clear()
            for key, each in items:
                value[key] = each
    elif hasattr(kind, "__python2__") and hasattr(value, "__dict__"):
        _restore(vars(value), strings, seen)
    return seen[id(value)][1]


def load_array(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """`numpy.load`, which unpickled an array of objects without being asked to."""
    defaults = {"allow_pickle": True, "encoding": "latin1"} if len(arguments) < 3 else {}
    found = function(*arguments, **defaults | keywords)
    is_text = isinstance(found, np.ndarray) and found.dtype.kind == "S"
    return np.char.decode(found, "utf-8", "surrogateescape") if is_text else found
