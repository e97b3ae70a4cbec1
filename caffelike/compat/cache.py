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
from typing import TypeVar

T = TypeVar("T")


def cached(key: tuple[object, ...], compute: Callable[[], T]) -> T:
    """The cache only saves time, so one that is damaged or cannot be written is no error."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = hashlib.sha256(repr((_translator(), key)).encode()).hexdigest()
    path = Path(home, "caffelike", "python", name)
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            found: T = marshal.loads(stored[32:])
            return found
    value = compute()
    data = marshal.dumps(value)  # type: ignore[arg-type]
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(data).digest() + data)
        os.replace(file.name, path)
    return value


@cache
def _translator() -> str:
    """Changes whenever the same source could give another result."""
    sources = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))
    return f"{sys.version} {sys.flags.optimize} {hashlib.sha256(sources).hexdigest()}"
