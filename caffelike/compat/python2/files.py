"""Python 2's files, in which text and binary mode were the same."""

import io
import os
import re
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Self

from caffelike.compat.python2.text import Bytes, as_binary, as_bytes, as_str, as_text


@io.BufferedIOBase.register
class File:
    """To a library, a binary stream that also takes text, and whose iterator gives text.

    The project's own calls go through `read` and the other functions below.
    """

    def __init__(self, name: Any, mode: str = "r", buffering: int = -1) -> None:
        """`name` is a path, a descriptor or an open binary stream."""
        self.mode, self.softspace, self._is_buffered = mode, 0, buffering not in (0, 1)
        self._is_universal = "U" in mode or (os.linesep != "\n" and "b" not in mode)
        binary_mode = (re.sub("[^rwax]", "", mode) or "r")[0] + ("+b" if "+" in mode else "b")
        is_stream = hasattr(name, "read")
        self._stream: Any = name if is_stream else open(as_text(name), binary_mode)  # noqa: SIM115
        self._lines: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if line := self.readline():
            return str(line, errors="surrogateescape")
        raise StopIteration

    def read(self, size: int | None = -1) -> bytes:
        data: bytes = self._stream.read(size)
        if self._lines:
            data, self._lines = b"".join(self._lines) + data, []
        return re.sub(rb"\r\n?", b"\n", data) if self._is_universal else data

    def readline(self, size: int = -1) -> bytes:
        if not self._is_universal:
            return self._stream.readline(size)  # type: ignore[no-any-return]
        if not self._lines:
            self._lines = re.sub(rb"\r\n?", b"\n", self._stream.readline(size)).splitlines(True)
        return self._lines.pop(0) if self._lines else b""

    def readlines(self, hint: int = -1) -> list[str]:
        return list(self if self._is_universal else map(as_text, self._stream.readlines(hint)))

    def write(self, data: Any) -> int:
        count: int = self._stream.write(as_bytes(data))
        if not self._is_buffered:
            self._stream.flush()
        return count

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)


class StringIO(File):
    def __init__(self, buf: Any = b"") -> None:
        super().__init__(io.BytesIO(as_bytes(buf)))

    @property
    def len(self) -> int:
        return len(self._stream.getvalue())

    def truncate(self, size: int | None = None) -> None:
        self._stream.seek(min(self._stream.truncate(size), self._stream.tell()))

    def reset(self) -> None:
        self._stream.seek(0)


class Popen(subprocess.Popen[bytes]):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for name in ("stdin", "stdout", "stderr"):
            if isinstance(stream := getattr(self, name), io.BufferedIOBase | io.RawIOBase):
                setattr(self, name, File(stream, buffering=0))

    def communicate(self, input: Any = None, timeout: float | None = None) -> Any:
        data = as_bytes(input) if isinstance(self.stdin, File) else input
        return as_str(super().communicate(data, timeout))


def open_file(name: Any, mode: str = "r", buffering: int = -1, **keywords: Any) -> Any:
    """Code for both versions may give Python 3's keywords."""
    return open(name, mode, buffering, **keywords) if keywords else File(name, mode, buffering)


def opening(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """For `gzip.open` and its kin."""
    stream = function(*arguments, **keywords)
    is_text = isinstance(getattr(stream, "file", stream), io.TextIOBase)
    return stream if is_text else File(stream, "b")


def read(method: Any, *size: Any) -> Any:
    data = method(*size)
    is_binary = size or "b" in str(getattr(getattr(method, "__self__", None), "mode", "b"))
    return as_binary(data) if is_binary else as_str(data)


def read_text(method: Callable[..., Any], *size: int) -> Any:
    lines = method(*size)
    return list(map(as_text, lines)) if isinstance(lines, list) else as_text(lines)


def giving_str(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    return as_str(function(*arguments, **keywords))


def write(method: Any, data: Any) -> None:
    stream = getattr(method, "__self__", None)
    if getattr(stream, "softspace", 0):
        set_softspace(stream, False)
    is_plain = type(data) is str and data.isascii()
    if type(stream) is File or (is_plain and type(stream) is io.TextIOWrapper):
        method(data)
    elif isinstance(stream, io.TextIOWrapper):
        stream.flush()
        stream.buffer.write(as_bytes(data))
    elif isinstance(stream, io.BufferedIOBase | io.RawIOBase):
        method(as_bytes(data))
    else:
        method(as_text(data) if isinstance(stream, io.TextIOBase) or type(data) is Bytes else data)


def write_lines(method: Any, lines: Iterable[Any]) -> None:
    for line in lines:
        write(method.__self__.write, line)


def set_softspace(stream: Any, is_due: bool) -> None:
    """Whether the next `print` owes this stream a space."""
    with suppress(AttributeError):
        stream.softspace = int(is_due)
