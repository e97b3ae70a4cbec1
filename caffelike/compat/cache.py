"""What was worked out from source text, kept in the user's cache folder."""

import hashlib
import marshal
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def cached(slot: object, key: object, compute: Callable[[], T]) -> T:
    """A slot, such as a file's name, holds the value for one key, so that edits add no entries."""
    digest, stored = _digest(key), load(slot)
    if stored and stored[0] == digest:
        found: T = stored[1]
        return found
    save(slot, (digest, value := compute()))
    return value


def load(slot: object) -> Any:
    """The cache only saves time, so one that is damaged or cannot be written is no error."""
    with suppress(OSError):
        stored = _path(slot).read_bytes()
        if stored[:32] == _checksum(stored[32:]):
            return marshal.loads(stored[32:])
    return None


def save(slot: object, value: Any) -> None:
    path, data = _path(slot), marshal.dumps(value)
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(data) + data)
        os.replace(file.name, path)


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "caffelike")


def _path(slot: object) -> Path:
    return home() / "python" / _digest((sys.version, slot))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def _checksum(data: bytes) -> bytes:
    """What another version of this package stored counts as damaged."""
    return hashlib.sha256(_own_source() + data).digest()


@cache
def _own_source() -> bytes:
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))
    return hashlib.sha256(sources).digest()
