"""The solver and nets as a log repeats them."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from caffelike.errors import InputError
from caffelike.formats import lenient
from caffelike.logs.lines import PROTOTXT_LINE, text_of

_PROTOTXT = re.compile(b"^" + PROTOTXT_LINE, re.MULTILINE)
# glog drops all that follows a message's first 30,000 bytes, of which the prefix takes some.
_GLOG_LIMIT = range(29_900, 30_001)


@dataclass(frozen=True)
class Echo:
    """Valid prototxt. If the log has only its beginning, the last whole block ends it."""

    text: str
    is_whole: bool = True

    def parse(self, message_class: Any) -> tuple[Any, list[lenient.UnknownField]]:
        """The message, and the fields in it that only a fork of Caffe has."""
        try:
            return lenient.parse(self.text, message_class, "the echo")
        except RecursionError:
            raise InputError("the echo is nested too deeply") from None


@lru_cache(maxsize=64)  # Appended runs share their echoes.
def recover(message: bytes, ends_file: bool) -> Echo | None:
    """From a message of glog's, in which other output may have landed."""
    lines = [line.rstrip() for line in _PROTOTXT.findall(message)]
    depth = whole = 0
    for count, line in enumerate(lines[:-1] if ends_file else lines, 1):
        depth += line.endswith(b"{") - (line.strip() == b"}")
        whole = count if depth == 0 else whole
    is_whole = whole == len(lines) and len(message) not in _GLOG_LIMIT
    return Echo(text_of(b"\n".join(lines[:whole])) + "\n", is_whole) if whole else None
