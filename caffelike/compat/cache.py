"""What was worked out from source files, kept in the user's cache folder."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# An entry also depends on the Python and the code that wrote it.
_WRITER = sys.version, max(file.stat().st_ctime_ns for file in Path(__file__).parent.glob("*.py"))


def home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "caffelike")


def cached(read: Callable[[Path], Any], file: Path) -> Any:
    """`read(file)`, as JSON. An entry that is damaged, or cannot be written, only costs time."""
    entry = home() / "python" / hashlib.sha256(bytes(file.absolute())).hexdigest()
    status = file.stat()
    stamp = [*_WRITER, status.st_ctime_ns, status.st_size]
    with suppress(OSError, ValueError):
        stored_stamp, found = json.loads(entry.read_bytes())
        if stored_stamp == stamp:
            return found
    found = read(file)
    with suppress(OSError):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        entry.write_text(json.dumps([stamp, found]))
    return found
