"""Caffe's binary files: .caffemodel, .solverstate and .binaryproto.

Large arrays are read and written in place, framed by hand: messages would copy each several
times, and cannot pass 2 GB.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
from google.protobuf.message import DecodeError

from caffelike import strings
from caffelike.errors import InputError, error_context, require
from caffelike.formats import blobs, wire
from caffelike.formats.blobs import Array, Stored, StoredLayer
from caffelike.formats.schema import (
    BlobProto,
    LayerParameter,
    NetParameter,
    RunState,
    SolverState,
    StoredState,
    V0LayerParameter,
    V1LayerParameter,
)
from caffelike.formats.wire import Chunk

# A blob's values and, with snapshot_diff, its last update.
BlobArrays = tuple[Array, Array | None]

RUN_STATE_VERSION = 1
_WEIGHTS_ENDINGS = (".caffemodel", ".npz", ".safetensors", ".pth", ".h5")
_LAYER_FIELDS = [wire.number_of(NetParameter, name) for name in ("layer", "layers", "input")]
_FIELDS_BEFORE_LAYERS = 1000
_parse_net = partial(wire.parse, NetParameter)
_SIGNATURES = {
    "hdf5": rb"\x89HDF\r\n\x1a\n",
    # Both are zip files, and their first members tell them apart.
    "npz": rb"PK\x03\x04.{26}[^\0]*?\.npy|PK\x05\x06",
    "torch": rb"PK\x03\x04|\x80[\x02-\x05]",
    "safetensors": rb".{4}\0{4}{",
}


def format_of(path: str) -> str:
    """By the content, since a .pt may be a prototxt, and a model may have no ending."""
    with open(path, "rb") as file:
        head = file.read(512)
    known = (name for name, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(known, "protobuf")


def read_model(path: str) -> list[StoredLayer]:
    """Names and blobs alone, of a model of any age or fork: other fields' numbers collide."""
    with _reading(path, "caffemodel"):
        kind = format_of(path)
        require(kind != "torch", "this is not a caffemodel, but a pickle or a zip file")
        if kind == "hdf5":
            from caffelike.formats import hdf5

            return hdf5.read_model(path)
        if kind != "protobuf":
            from caffelike.formats import named

            return named.to_layers(named.read_arrays(path, kind))
        content = _content(path)
        layers = [_layer(part, LayerParameter) for part in _parts(content, NetParameter, "layer")]
        for part in _parts(content, NetParameter, "layers"):
            inner = _parts(part, V1LayerParameter, "layer")
            layers.append(
                _layer(inner[0], V0LayerParameter) if inner else _layer(part, V1LayerParameter)
            )
        return layers


def _layer(content: memoryview, message: Any) -> StoredLayer:
    name = strings.for_message(b"".join(_parts(content, message, "name")[-1:]))
    return StoredLayer(name, list(map(blobs.parse, _parts(content, message, "blobs"))))


def _parts(content: memoryview, message: Any, name: str) -> list[memoryview]:
    number = wire.number_of(message, name)
    payloads = (field.payload for field in wire.fields(content) if field.number == number)
    return [payload for payload in payloads if payload is not None]


def read_state(path: str) -> tuple[StoredState, list[Stored]]:
    """A solverstate's counters, and its history."""
    with _reading(path, "solverstate"):
        if format_of(path) == "hdf5":
            from caffelike.formats import hdf5

            state, history = hdf5.read_state(path)
        else:
            content, number = _content(path), wire.number_of(SolverState, "history")
            others = (field.whole for field in wire.fields(content) if field.number != number)
            state = wire.parse(StoredState, b"".join(others))
            history = list(map(blobs.parse, _parts(content, SolverState, "history")))
        require(state.HasField("iter") and state.iter >= 0, "this is not a solverstate")
        return state, history


def read_run_state(path: str) -> RunState:
    """Our addition to a solverstate, without reading the history. Empty in Caffe's."""
    with _reading(path, "solverstate"):
        require(os.path.getsize(path), "the file is empty")
        if format_of(path) == "hdf5":
            from caffelike.formats import hdf5

            return hdf5.read_run_state(path)
        for field in wire.fields(_mapped(path)):
            if field.number == wire.number_of(StoredState, "run"):
                return wire.parse(StoredState, bytes(field.whole)).run
        return RunState()


def read_array(path: str) -> Array:
    with _reading(path, "binaryproto"):
        return blobs.to_array(blobs.parse(_content(path)))


def is_model(path: str) -> bool:
    """Whether a file holds weights, and not text. A pipe is left unread."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return False
    with error_context(path), suppress(DecodeError):
        if path.endswith(_WEIGHTS_ENDINGS) or format_of(path) != "protobuf":
            return True
        for field in islice(wire.fields(_mapped(path)), _FIELDS_BEFORE_LAYERS):
            if field.number not in NetParameter.DESCRIPTOR.fields_by_number:
                break
            if field.number in _LAYER_FIELDS:
                return field.payload is not None
    return False


def read_definition(path: str, parse: Callable[[bytes], NetParameter] = _parse_net) -> NetParameter:
    """A model without its blobs, and empty for a format that holds weights alone."""
    with _reading(path, "caffemodel"):
        require(os.path.getsize(path), "the file is empty")
        if format_of(path) != "protobuf":
            return NetParameter()
        return parse(b"".join(_without_blobs(_mapped(path), NetParameter)))


def _without_blobs(content: memoryview, message: Any) -> Iterator[Chunk]:
    inner = {"layer": LayerParameter, "layers": V1LayerParameter}
    if message is not NetParameter:
        inner = {"layer": V0LayerParameter} if message is V1LayerParameter else {}
    for field in wire.fields(content):
        name = getattr(message.DESCRIPTOR.fields_by_number.get(field.number), "name", "")
        if name in inner and field.payload is not None:
            yield from wire.delimited(message, name, [*_without_blobs(field.payload, inner[name])])
        elif name != "blobs":
            yield field.whole


def _mapped(path: str) -> memoryview:
    return np.memmap(path, mode="r").data


def read_net(path: str) -> NetParameter:
    """A whole model, settings and all."""
    with _reading(path, "caffemodel"):
        return wire.parse(NetParameter, cast(bytes, _content(path).obj))


@contextmanager
def _reading(path: str, kind: str) -> Iterator[None]:
    with error_context(path):
        try:
            yield
        except DecodeError:
            raise InputError(f"this is not a {kind}, or it is cut short") from None


def _content(path: str) -> memoryview:
    content = Path(path).read_bytes()
    require(content, "the file is empty")
    return memoryview(content)


def repack(source: str, path: str) -> Iterable[Chunk]:
    """A model's names and blobs, without its net, in the format that `path` ends in."""
    from caffelike.formats import hdf5, named

    model = read_model(source)
    with error_context(source):
        layers = [(layer.name, named.arrays_of(layer)) for layer in model if layer.blobs]
        require(layers, "it holds no weights")
        if path.lower().endswith(named.ENDINGS):
            return named.chunks(layers, path)
        if path.lower().endswith(".h5"):
            hdf5.check_layer_names([name for name, _ in layers])
            return [hdf5.model_bytes({name: [(x, None) for x in held] for name, held in layers})]
        stored: list[tuple[LayerParameter, list[BlobArrays]]] = []
        for name, held in layers:
            error = f"layer {name!r} shares a blob with another; give its net as --model"
            require(all(array is not None for array in held), error)
            stored.append((LayerParameter(name=name), [(x, None) for x in held if x is not None]))
        return model_chunks("", stored)


def model_chunks(
    name: str, layers: Iterable[tuple[LayerParameter, list[BlobArrays]]]
) -> Iterator[Chunk]:
    yield wire.serialize(NetParameter(name=name))
    for layer, arrays in layers:
        content: list[Chunk] = [wire.serialize(layer)]
        for data, diff in arrays:
            content += wire.delimited(LayerParameter, "blobs", blob_chunks(data, diff))
        yield from wire.delimited(NetParameter, "layer", content)


def state_chunks(head: StoredState, history: Iterable[Array]) -> Iterator[Chunk]:
    # Our addition goes ahead of the history, so that a file cut short cannot pass for Caffe's.
    yield wire.serialize(head)
    for values in history:
        yield from wire.delimited(SolverState, "history", blob_chunks(values))


def blob_chunks(data: Array, diff: Array | None = None) -> list[Chunk]:
    chunks: list[Chunk] = []
    for name, values in (("data", data), ("diff", diff)):
        if values is not None:
            flat = np.ascontiguousarray(values, "<f4").reshape(-1)
            chunks += wire.delimited(BlobProto, name, [flat.data.cast("B")])
    return [
        *chunks,
        BlobProto(shape={"dim": data.shape} if data.ndim else None).SerializeToString(),
    ]
