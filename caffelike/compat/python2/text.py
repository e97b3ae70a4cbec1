"""Python 2's `str`, which held both text and binary data.

Text is Python 3's `str`, with UTF-8 as its bytes and a lone surrogate for a byte that is not
UTF-8. Binary data is `Bytes`. Each is accepted where the other is expected.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_BYTE_CODECS = ("base64", "bz2", "hex", "quopri", "uu", "zlib")


def as_bytes(value: Any) -> Any:
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def as_text(value: Any) -> Any:
    return str(value, errors="surrogateescape") if isinstance(value, bytes) else value


def as_binary(value: Any) -> Any:
    """A library's bytes, alone or in a tuple or list, as the project should get them."""
    if type(value) in (tuple, list):
        return type(value)(map(as_binary, value))
    return Bytes(value) if isinstance(value, bytes) and type(value) is not Bytes else value


def as_str(value: Any) -> Any:
    """For bytes that can be either. Both results give the same bytes back."""
    if type(value) in (tuple, list):
        return type(value)(map(as_str, value))
    if not isinstance(value, bytes):
        return value
    try:
        return Bytes(value) if b"\0" in value else str(value, "utf-8")
    except UnicodeDecodeError:
        return Bytes(value)


class Bytes(bytes):
    """Bytes to a library, and a string to the project."""

    __slots__ = ()

    def __str__(self) -> str:
        return str(self, errors="surrogateescape")

    def __repr__(self) -> str:
        return super().__repr__()[1:]

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(memoryview(self)),)  # A pickle should not need caffelike.

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Bytes([found] if isinstance(found, int) else found)

    def __iter__(self) -> Iterator[Any]:
        return (Bytes([byte]) for byte in super().__iter__())

    def __radd__(self, other: Any) -> Any:
        return _like(other, as_bytes(other) + memoryview(self))

    def __add__(self, other: Any) -> Any:
        return _like(other, super().__add__(as_bytes(other)))

    def __mod__(self, values: Any) -> Any:
        return Bytes(as_bytes(str(self) % values))

    def format(self, *arguments: Any, **keywords: Any) -> Any:
        return Bytes(as_bytes(str(self).format(*arguments, **keywords)))

    def join(self, parts: Iterable[Any]) -> Any:
        return Bytes(super().join(map(as_bytes, parts)))

    def encode(self, encoding: str = "ascii", errors: str = "strict") -> Any:
        return encode(str(self).encode, encoding, errors)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> Any:
        return decode(self, encoding, errors)


def _like(other: Any, joined: Any) -> Any:
    """Data joined to words, such as a folder's name, is words too."""
    is_words = isinstance(other, str) and other and joined.isascii()
    return as_str(joined) if is_words else as_binary(joined)


def _taking_text(name: str, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: Bytes, *arguments: Any) -> Any:
        taken = [tuple(map(as_bytes, a)) if type(a) is tuple else as_bytes(a) for a in arguments]
        return convert(getattr(bytes, name)(self, *taken))

    return method


_OPERATORS = "contains eq ge gt le lt mul ne rmul"
_METHODS = """count endswith find index ljust lower lstrip partition replace rfind rindex rjust
    rpartition rsplit rstrip split splitlines startswith strip upper zfill"""
for _name in _OPERATORS.split():
    setattr(Bytes, f"__{_name}__", _taking_text(f"__{_name}__", as_binary))
for _name in _METHODS.split():
    setattr(Bytes, _name, _taking_text(_name, as_str))


def encode(method: Any, encoding: str = "utf-8", errors: str = "strict") -> Any:
    """`str.encode`. The result is text where it can be, since most go on to name a file."""
    text = method.__self__
    if encoding.replace("-", "_") == "string_escape":
        return repr(b'"' + as_bytes(text))[3:-1]
    name = codecs.lookup(encoding).name
    if name in _BYTE_CODECS:
        return as_str(codecs.encode(as_bytes(text), name))
    if name == "rot-13":
        return codecs.encode(text, "rot13")
    return as_str(method(encoding, "surrogateescape" if errors == "strict" else errors))


def decode(text: str | bytes, encoding: str = "utf-8", errors: str = "strict") -> Any:
    data = as_bytes(text)
    if encoding.replace("-", "_") == "string_escape":
        return as_str(str(data, "unicode_escape").encode("latin-1"))
    name = codecs.lookup(encoding).name
    return as_str(codecs.decode(data, name)) if name in _BYTE_CODECS else str(data, name, errors)


def join(method: Any, parts: Iterable[Any]) -> Any:
    parts = list(parts)
    try:
        return method(parts)
    except TypeError:
        if not any(isinstance(part, bytes) for part in parts):
            raise
    return _like(method.__self__, as_bytes(method.__self__).join(map(as_bytes, parts)))


def on_bytes(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function whose strings are all binary, such as `zlib.compress`."""
    keywords = {key: as_bytes(value) for key, value in keywords.items()}
    return as_binary(function(*map(as_bytes, arguments), **keywords))


def on_text(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Call a function whose strings are all text, such as `os.path.join`."""
    return function(*map(as_text, arguments), **keywords)
