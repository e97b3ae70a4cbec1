"""Caffe's binary files: .caffemodel, .solverstate and .binaryproto.

Large arrays are written straight from their own memory, framed by hand: building messages from
them would copy each several times.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffelike.errors import InputError, blame, require
from caffelike.formats import blobs
from caffelike.formats.blobs import Array
from caffelike.formats.schema import (
    BlobProto,
    LayerParameter,
    NetParameter,
    PackedBlob,
    SolverState,
    StoredNet,
    StoredState,
)

Chunk = bytes | memoryview
# A blob's values and, with snapshot_diff, its last update.
BlobArrays = tuple[Array, Array | None]

RUN_STATE_VERSION = 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_model(path: str) -> list[Any]:
    """The layers of a model, each with a `name` and `blobs`. In HDF5, a blob may be None."""
    with blame(path):
        if _is_hdf5(path):
            from caffelike.formats import hdf5

            return hdf5.read_model(path)
        model = _parse(path, "caffemodel", StoredNet)
    return [*model.layer, *(old.layer if old.HasField("layer") else old for old in model.layers)]


def read_state(path: str) -> StoredState:
    with blame(path):
        if _is_hdf5(path):
            from caffelike.formats import hdf5

            state = hdf5.read_state(path)
        else:
            state = _parse(path, "solverstate", StoredState)
        require(state.HasField("iter") and state.iter >= 0, "this is not a solverstate")
        require(
            not state.HasField("run") or state.run.version == RUN_STATE_VERSION,
            f"its format version is {state.run.version}; upgrade caffelike to resume from it",
        )
        return state


def read_array(path: str) -> Array:
    with blame(path):
        return blobs.to_array(_parse(path, "binaryproto", PackedBlob))


def read_net(path: str) -> NetParameter:
    """A whole model, settings and all."""
    with blame(path):
        return _parse(path, "caffemodel", NetParameter)


def _is_hdf5(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE


def _parse(path: str, kind: str, view: Any) -> Any:
    content = Path(path).read_bytes()
    require(content, "the file is empty")
    try:
        return view.FromString(content)
    except DecodeError:
        raise InputError(f"this is not a {kind}, or it is cut short") from None


def model_chunks(
    name: str, layers: Iterable[tuple[LayerParameter, list[BlobArrays]]]
) -> Iterator[Chunk]:
    yield NetParameter(name=name).SerializeToString()
    for layer, arrays in layers:
        content = [layer.SerializeToString()]
        for data, diff in arrays:
            content += _field(LayerParameter, "blobs", blob_chunks(data, diff))
        yield from _field(NetParameter, "layer", content)


def state_chunks(head: StoredState, history: Iterable[Array]) -> Iterator[Chunk]:
    # Our addition goes ahead of the history, so that a file cut short cannot pass for Caffe's.
    yield head.SerializeToString()
    for values in history:
        yield from _field(SolverState, "history", blob_chunks(values))


def blob_chunks(data: Array, diff: Array | None = None) -> list[Chunk]:
    chunks: list[Chunk] = []
    for name, values in (("data", data), ("diff", diff)):
        if values is not None:
            flat = np.ascontiguousarray(values, "<f4").reshape(-1)
            chunks += _field(BlobProto, name, [flat.data.cast("B")])
    return [
        *chunks,
        BlobProto(shape={"dim": data.shape} if data.ndim else None).SerializeToString(),
    ]


def _field(message: Any, name: str, content: list[Chunk]) -> list[Chunk]:
    """A length-delimited field of protobuf's wire format."""
    tag = message.DESCRIPTOR.fields_by_name[name].number << 3 | 2
    return [varint(tag) + varint(sum(map(len, content))), *content]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
