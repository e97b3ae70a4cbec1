"""Models and solver states in Caffe's HDF5 layout."""

import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import h5py
import numpy as np
from google.protobuf.message import DecodeError

from caffelike import strings
from caffelike.errors import InputError, require
from caffelike.formats import wire
from caffelike.formats.blobs import Array, Stored, StoredLayer
from caffelike.formats.schema import RunState, StoredState

_PLATEAU_FIELDS = {"minimum_loss": np.float32, "iter_last_event": np.int32}
_RUN_STATE, _RECORD = "caffelike_run", "caffelike_record"


@contextmanager
def opened(path: str) -> Iterator[h5py.File]:
    """Without a lock, so that a read-only folder works and a reader never blocks a writer."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, LookupError, ValueError, TypeError, RuntimeError, DecodeError) as error:
        raise InputError(
            f"this is not the HDF5 file it should be, or it is damaged ({error})"
        ) from None


def numbers(group: h5py.Group, name: str) -> h5py.Dataset:
    dataset = group.get(name)
    require(isinstance(dataset, h5py.Dataset), f"it has no dataset {name!r}, only {list(group)}")
    require(dataset.dtype.kind in "fiu", f"dataset {name!r} holds {dataset.dtype}, not numbers")
    return dataset


def _blob(group: h5py.Group, index: int) -> Stored:
    values = np.asarray(numbers(group, str(index)))
    return Stored(values.shape, values.reshape(-1))


def read_model(path: str) -> list[StoredLayer]:
    layers = []

    def take(name: str | bytes, item: h5py.Group | h5py.Dataset) -> None:
        if isinstance(item, h5py.Group):  # A slash in a layer's name makes groups within groups.
            stored = {int(key) for key in item if isinstance(item[key], h5py.Dataset)}
            require(max(stored, default=0) < 1000, f"group {name!r} is not a layer")
            indices = range(max(stored, default=-1) + 1)
            blobs = [_blob(item, i) if i in stored else None for i in indices]
            layers.append(StoredLayer(strings.for_message(name), blobs))

    with opened(path) as file:
        require(
            isinstance(file.get("data"), h5py.Group), "it is not a model: it has no group 'data'"
        )
        file["data"].visititems(take)
    return layers


def read_record(path: str) -> bytes:
    with opened(path) as file:
        return bytes(file[_RECORD][()].tobytes()) if _RECORD in file else b""


def with_record(model: Iterable[wire.Chunk], record: bytes) -> memoryview:
    """Caffe reads only a model's group `data`."""
    image = io.BytesIO(b"".join(model))
    with h5py.File(image, "r+") as file:
        file[_RECORD] = np.frombuffer(record, np.uint8)
    return image.getbuffer()


def _run_state(file: h5py.File) -> RunState:
    return wire.parse(RunState, file[_RUN_STATE][()].tobytes() if _RUN_STATE in file else b"")


def read_run_state(path: str) -> RunState:
    with opened(path) as file:
        return _run_state(file)


def read_state(path: str) -> tuple[StoredState, list[Stored]]:
    with opened(path) as file:
        require("iter" in file and "history" in file, "this is not a solverstate")
        state = StoredState(
            iter=int(np.ravel(file["iter"])[0]), current_step=int(np.ravel(file["current_step"])[0])
        )
        for name in _PLATEAU_FIELDS.keys() & file.keys():
            setattr(state, name, np.ravel(file[name])[0].item())
        if "learned_net" in file:
            state.learned_net = strings.for_message(bytes(file["learned_net"][()]))
        history = [_blob(file["history"], i) for i in range(len(file["history"]))]
        if _RUN_STATE in file:
            state.run.MergeFrom(_run_state(file))
    return state, history


def check_layer_names(names: list[str]) -> None:
    for name in names:
        require(
            not {"", "."} & set(name.split("/")) and "\0" not in name,
            f"an HDF5 snapshot cannot hold a layer named {name!r}",
        )
    require(
        len(set(names)) == len(names), "an HDF5 snapshot needs a name of its own for each layer"
    )


def model_bytes(layers: Mapping[str, list[tuple[Array | None, Array | None]]]) -> memoryview:
    """Each blob is its values, unless another layer owns them, and perhaps its last update."""
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        has_diffs = any(diff is not None for blobs in layers.values() for _, diff in blobs)
        for name, blobs in sorted(layers.items()):  # So that a is made before a/b.
            for part in ("data", "diff")[: 1 + has_diffs]:
                file.create_group(strings.to_bytes(f"{part}/{name}"))
            for index, arrays in enumerate(blobs):
                for part, values in zip(("data", "diff"), arrays, strict=True):
                    if values is not None:
                        file[strings.to_bytes(f"{part}/{name}/{index}")] = values
    return image.getbuffer()


def state_bytes(head: StoredState, history: Iterable[Array]) -> memoryview:
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        file["iter"] = np.array([head.iter], np.int32)
        file["current_step"] = np.array([head.current_step], np.int32)
        for field, kind in _PLATEAU_FIELDS.items():
            if head.HasField(field):
                file[field] = np.array([getattr(head, field)], kind)
        name = strings.to_bytes(head.learned_net)
        file["learned_net"] = np.array(name, f"S{len(name) + 1}")  # Caffe needs the closing NUL.
        file[_RUN_STATE] = np.frombuffer(wire.serialize(head.run), np.uint8)
        group = file.create_group("history")
        for index, values in enumerate(history):
            group[str(index)] = values
    return image.getbuffer()
