"""Caffe's binary files: .caffemodel, .solverstate and .binaryproto.

Serialised messages can be joined end to end, so files are written a layer at a time.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from caffelike.errors import InputError, blame, require
from caffelike.formats import blobs, schema
from caffelike.formats.blobs import Array
from caffelike.formats.schema import LayerParameter, NetParameter, RunState, SolverState

RUN_STATE_VERSION = 1
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_model(path: str) -> NetParameter:
    with blame(path):
        [model] = _parse(path, "caffemodel", NetParameter)
        require(not model.layers, "models in the V0 and V1 formats are not supported yet")
        return model


def read_state(path: str) -> tuple[SolverState, RunState | None]:
    """The state, and our addition to it, which one written by Caffe lacks."""
    with blame(path):
        state, appendix = _parse(path, "solverstate", SolverState, schema.StateAppendix)
        require(state.HasField("iter") and state.iter >= 0, "this is not a solverstate")
        if not appendix.HasField("run"):
            return state, None
        require(
            appendix.run.version == RUN_STATE_VERSION,
            f"its format version is {appendix.run.version}; upgrade caffelike to resume from it",
        )
        return state, appendix.run


def read_array(path: str) -> Array:
    with blame(path):
        [blob] = _parse(path, "binaryproto", schema.BlobProto)
        return blobs.to_array(blob)


def _parse(path: str, kind: str, *views: Any) -> list[Any]:
    content = Path(path).read_bytes()
    require(content, "the file is empty")
    require(not content.startswith(_HDF5_SIGNATURE), "HDF5 files are not supported yet")
    try:
        return [view.FromString(content) for view in views]
    except DecodeError:
        raise InputError(f"this is not a {kind}, or it is cut short") from None


def model_chunks(name: str, layers: Iterable[LayerParameter]) -> Iterator[bytes]:
    yield NetParameter(name=name).SerializeToString()
    for layer in layers:
        yield NetParameter(layer=[layer]).SerializeToString()


def state_chunks(head: SolverState, history: Iterable[Array], run: RunState) -> Iterator[bytes]:
    yield head.SerializeToString()
    # Ahead of the history, so that a file cut short cannot pass for one of Caffe's.
    appendix = schema.StateAppendix(run=run)
    appendix.run.version = RUN_STATE_VERSION
    yield appendix.SerializeToString()
    for values in history:
        yield SolverState(history=[blobs.from_array(values)]).SerializeToString()
