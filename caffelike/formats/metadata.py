"""Named texts in a prototxt or a caffemodel, which Caffe passes over."""

import os
import re
from collections.abc import Mapping

import numpy as np

from caffelike.formats import binary, prototxt, wire

PREFIX = "caffelike."
_COMMENT = re.compile(rf"^[ \t]*# ({re.escape(PREFIX)}\w+): (.*\S)", re.MULTILINE)
# Of NetParameter. Caffe skips any number that it does not know.
_MODEL_FIELD = 50000


def as_comments(entries: Mapping[str, str]) -> str:
    """Each text must be one line."""
    return "".join(f"# {key}: {text}\n" for key, text in entries.items())


def as_model_field(entries: Mapping[str, str]) -> bytes:
    """The bytes to add at a caffemodel's end."""
    text = as_comments(entries).encode()
    return text and wire.varint(_MODEL_FIELD << 3 | 2) + wire.varint(len(text)) + text


def read_metadata(path: str) -> dict[str, str]:
    """Of a file that has been read as a net. A pipe cannot be read again, and has none."""
    if not os.path.isfile(path):
        return {}
    if not binary.is_model(path):
        return dict(_COMMENT.findall(prototxt.read_text(path)))
    if binary.format_of(path) != "protobuf":
        return {}
    fields = wire.fields(np.memmap(path, mode="r").data)
    text = b"".join(field.payload or b"" for field in fields if field.number == _MODEL_FIELD)
    return dict(_COMMENT.findall(text.decode(errors="replace")))
