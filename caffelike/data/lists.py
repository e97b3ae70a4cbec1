"""Text files that list images with their labels."""

import codecs
import re
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from caffelike import glog
from caffelike.errors import InputError, error_context, require
from caffelike.lazily import Lazily

_LABEL = re.compile(r"([-+]?\d{1,10})(\.0*)?", re.ASCII)


def read_text(path: str) -> str:
    return _decoded(_content(path))


def numbered_lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after its place for a message."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line.strip():
            yield f"{path}:{number}", line.strip()


def _content(path: str) -> bytes:
    with error_context(path):
        content = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
        require(b"\0" not in content, "this is UTF-16 or a binary file; save it as UTF-8 text")
        require(content and not content.isspace(), "the file is empty")
    return content.replace(b"\r\n", b"\n").replace(b"\r", b"\n").removesuffix(b"\n")


def _decoded(content: bytes) -> str:
    """Decoded as the system does its own, a name comes back to the same bytes when opened."""
    return content.decode(sys.getfilesystemencoding(), "surrogateescape")


def read_image_list(path: str, *, labels_optional: bool = False) -> tuple[Sequence[str], list[int]]:
    """Each line is a name, which may have spaces in it, and a whole number."""
    content = b"\n%s\n" % _content(path)
    breaks = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
    labels = _plain_labels(content, breaks)
    others = {
        at: _decoded(content[breaks[at] : breaks[at + 1]]).strip()
        for at in np.flatnonzero(labels < 0).tolist()
    }
    if len(others) == len(labels) and labels_optional:
        names = list(filter(None, others.values()))
        if all(len(name.split()) == 1 for name in names):
            glog.warn(f"{path} has no labels; as in Caffe, each is taken to be 0")
            return names, [0] * len(names)
    for at, line in others.items():
        labels[at] = _label(line, f"{path}:{at + 1}") if line else 0
    blank = [at for at, line in others.items() if not line]
    starts: Any = np.delete(breaks[:-1], blank) + 1
    return Lazily(partial(_name_at, content), starts), np.delete(labels, blank).tolist()


def _plain_labels(content: bytes, breaks: NDArray[np.intp]) -> NDArray[np.int64]:
    """For all lines at once. It is -1 unless the line is a name, a blank and digits."""
    codes, starts, at = np.frombuffer(content, np.uint8), breaks[:-1] + 1, breaks[1:] - 1
    labels = np.zeros(len(at), np.int64)
    for place in range(9):
        digits = codes[at] - np.uint8(ord("0"))
        if not (goes_on := digits < 10).any():
            break
        labels += np.int64(10**place) * (digits * goes_on)
        at -= goes_on
    is_parted = (codes[at] == ord(" ")) | (codes[at] == ord("\t"))
    labels[~(is_parted & (at < breaks[1:] - 1) & (codes[starts] > ord(" ")))] = -1
    return labels


def _label(line: str, place: str) -> int:
    *name, last = line.rsplit(maxsplit=1)
    label = _LABEL.fullmatch(last)
    require(name, f"{place}: {line!r} needs a space and a label, such as 0, after it")
    if label is None or abs(int(label[1])) >= 2**31:
        raise InputError(f"{place}: the label {last!r} is not a whole number of 32 bits")
    return int(label[1])


def _name_at(content: bytes, start: int) -> str:
    return _decoded(content[start : content.index(b"\n", start)]).strip().rsplit(maxsplit=1)[0]
