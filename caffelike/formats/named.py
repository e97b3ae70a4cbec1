"""Weights as arrays by name, in .npz and .safetensors: `conv1.0` is the first blob of `conv1`."""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from caffelike import strings
from caffelike.errors import InputError, require
from caffelike.formats import blobs
from caffelike.formats.blobs import Array, Stored, StoredLayer
from caffelike.formats.wire import Chunk

ENDINGS = (".npz", ".safetensors")
_KEY = re.compile(r"(.*)\.(\d{1,3})", re.DOTALL)


def read_arrays(path: str, kind: str) -> dict[str, NDArray[Any]]:
    try:
        if kind == "safetensors":
            return safetensors.numpy.load_file(path)
        with np.load(path, allow_pickle=False) as file:
            return {key: np.asarray(array) for key, array in file.items()}
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"this .{kind} cannot be read ({error})") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"this is not a .{kind} of plain arrays, or it is damaged") from None


def to_layers(arrays: Mapping[str, NDArray[Any]]) -> list[StoredLayer]:
    layers: dict[str, dict[int, Stored]] = {}
    for key, array in arrays.items():
        if not (match := _KEY.fullmatch(key)):
            raise InputError(f"{key!r} does not name a layer and a blob, as 'conv1.0' does")
        require(array.dtype.kind in "fiu", f"{key!r} holds {array.dtype}, not numbers")
        # Four axes may come from an old model, and so stand for fewer.
        blob = Stored(array.shape, array.reshape(-1), is_legacy=array.ndim == 4)
        layers.setdefault(strings.for_message(match[1]), {})[int(match[2])] = blob
    return [
        StoredLayer(name, [held.get(index) for index in range(max(held) + 1)])
        for name, held in layers.items()
    ]


def arrays_of(layer: StoredLayer) -> list[Array | None]:
    """An old model's biases and matrices lose the leading ones that made them up to four axes."""
    arrays = [blobs.to_array(blob) if blob else None for blob in layer.blobs]
    if [blob and blob.is_legacy for blob in layer.blobs] == [True, True]:
        weight, bias = map(np.asarray, arrays)
        if bias.shape[:3] == (1, 1, 1) and bias.size in (weight.shape[0], weight.shape[2]):
            is_matrix = weight.shape[:3] == (1, 1, bias.size)
            return [weight[0, 0] if is_matrix else weight, bias.reshape(-1)]
    return arrays


def chunks(layers: Iterable[tuple[str, Sequence[Array | None]]], path: str) -> list[Chunk]:
    """In the format that `path` ends in."""
    by_key: dict[str, Any] = {}
    for name, arrays in layers:
        for index, array in enumerate(arrays):
            key = f"{name}.{index}"
            require(key not in by_key, f"{path} cannot hold two layers named {name!r}")
            if array is not None:
                by_key[key] = np.asarray(array, order="C")
    if path.lower().endswith(".safetensors"):
        return [safetensors.numpy.save(by_key)]
    np.savez(image := io.BytesIO(), **by_key)
    return [image.getbuffer()]
