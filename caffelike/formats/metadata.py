"""Named texts in a prototxt or a model, which Caffe passes over."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain

import numpy as np
from google.protobuf.message import DecodeError

from caffelike.formats import binary, named, prototxt, wire
from caffelike.formats.wire import Chunk

PREFIX = "caffelike."
_COMMENT = re.compile(rf"^[ \t]*# ({re.escape(PREFIX)}\w+): (.*\S)", re.MULTILINE)
# Of NetParameter. Caffe skips any number that it does not know.
_MODEL_FIELD = 50000


def as_comments(entries: Mapping[str, str]) -> str:
    """Each text must be one line."""
    return "".join(f"# {key}: {text}\n" for key, text in entries.items())


def with_metadata(model: Iterable[Chunk], entries: Mapping[str, str], path: str) -> Iterable[Chunk]:
    """The content of a model that is to be saved as `path`. Files of arrays have no room for it."""
    text = as_comments(entries).encode()
    if not text or path.lower().endswith(named.ENDINGS):
        return model
    if path.lower().endswith(".h5"):
        from caffelike.formats import hdf5

        return [hdf5.with_record(model, text)]
    return chain(model, [wire.varint(_MODEL_FIELD << 3 | 2), wire.varint(len(text)), text])


def read_metadata(path: str) -> dict[str, str]:
    """Of a file that has been read as a net. A pipe cannot be read again, and has none."""
    if not os.path.isfile(path):
        return {}
    if not binary.is_model(path):
        return dict(_COMMENT.findall(prototxt.read_text(path)))
    text, kind = b"", binary.format_of(path)
    if kind == "hdf5":
        from caffelike.formats import hdf5

        text = hdf5.read_record(path)
    elif kind == "protobuf":
        fields = wire.fields(np.memmap(path, mode="r").data)
        with suppress(DecodeError):  # Whoever loads the weights reports a damaged model.
            text = b"".join(each.payload or b"" for each in fields if each.number == _MODEL_FIELD)
    return dict(_COMMENT.findall(text.decode(errors="replace")))
