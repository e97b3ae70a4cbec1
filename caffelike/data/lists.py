"""Text files that list images with their labels."""

import codecs
import re
import sys
from pathlib import Path

from caffelike import glog
from caffelike.errors import InputError, error_context, require

_LABEL = re.compile(r"([-+]?\d{1,10})(\.0*)?", re.ASCII)


def read_text(path: str) -> str:
    with error_context(path):
        # Decoded as the system does its own, a name comes back to the same bytes when opened.
        lines = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        text = b"\n".join(lines).decode(sys.getfilesystemencoding(), "surrogateescape")
        require("\0" not in text, "this is UTF-16 or a binary file; save it as UTF-8 text")
        require(text.strip(), "the file is empty")
    return text


def read_image_list(path: str, *, labels_optional: bool = False) -> tuple[list[str], list[int]]:
    """Each line is a name, which may have spaces in it, and a whole number."""
    lines = [(at, line.strip()) for at, line in enumerate(read_text(path).split("\n"), start=1)]
    lines = [(at, line) for at, line in lines if line]
    if labels_optional and all(len(line.split()) == 1 for _, line in lines):
        glog.warn(f"{path} has no labels; as in Caffe, each is taken to be 0")
        return [line for _, line in lines], [0] * len(lines)
    names, labels = [], []
    for at, line in lines:
        *name, last = line.rsplit(maxsplit=1)
        label = _LABEL.fullmatch(last)
        if not name:
            raise InputError(
                f"{path}:{at}: {line!r} needs a space and a label, such as 0, after it"
            )
        if label is None or abs(int(label[1])) >= 2**31:
            raise InputError(f"{path}:{at}: the label {last!r} is not a whole number of 32 bits")
        names.append(name[0])
        labels.append(int(label[1]))
    return names, labels
