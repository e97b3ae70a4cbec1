"""Stored blobs as NumPy arrays, by way of packed bytes: element by element takes minutes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import require
from caffelike.formats import wire
from caffelike.formats.schema import BlobProto, PackedBlob

Array = NDArray[np.float32]
Shape = tuple[int, ...]

_LEGACY_AXES = ("num", "channels", "height", "width")
# By NVCaffe's numbers for them.
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}
_FIELDS_WHEN_PACKED = 16


@dataclass(frozen=True)
class Stored:
    shape: Shape
    # Flat and read-only, since they are a view of the file's bytes.
    values: NDArray[np.floating]
    is_legacy: bool = False


@dataclass(frozen=True)
class StoredLayer:
    name: str
    # None stands for a blob that belongs to another layer, which HDF5 files leave out.
    blobs: Sequence[Stored | None]


def describe(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def parse(content: memoryview) -> Stored:
    """From the bytes of a BlobProto, without copying its values if they are packed."""
    fields = list(islice(wire.fields(content), _FIELDS_WHEN_PACKED))
    data, diff = wire.number_of(BlobProto, "data"), wire.number_of(BlobProto, "diff")
    pieces = [field.payload for field in fields if field.number == data]
    if len(fields) < _FIELDS_WHEN_PACKED and len(pieces) == 1 and pieces[0] is not None:
        rest = b"".join(field.whole for field in fields if field.number not in (data, diff))
        return _unpack(PackedBlob.FromString(rest), pieces[0])
    blob = PackedBlob.FromString(BlobProto.FromString(bytes(content)).SerializeToString())
    return _unpack(blob, b"".join(blob.data))


def _unpack(blob: PackedBlob, data: wire.Chunk) -> Stored:
    kind = "<f4"
    if blob.double_data:
        data, kind = b"".join(blob.double_data), "<f8"
    elif blob.raw_data and not data:
        require(blob.raw_data_type in _RAW_TYPES, "a blob holds integers, not weights")
        data, kind = blob.raw_data, _RAW_TYPES[blob.raw_data_type]
    values = np.frombuffer(data, kind, len(data) // np.dtype(kind).itemsize)
    if any(map(blob.HasField, _LEGACY_AXES)):
        return Stored(tuple(getattr(blob, axis) for axis in _LEGACY_AXES), values, is_legacy=True)
    return Stored(tuple(blob.shape.dim), values)


def fits(blob: Stored, shape: Shape) -> bool:
    """A legacy blob always has four axes, and may begin with more ones than `shape`."""
    return blob.shape == ((1,) * (4 - len(shape)) if blob.is_legacy else ()) + shape


def to_array(blob: Stored | BlobProto, expected: Shape | None = None) -> Array:
    stored = blob if isinstance(blob, Stored) else parse(memoryview(blob.SerializeToString()))
    shape, values = stored.shape, stored.values
    expected = shape if expected is None else expected
    require(
        fits(stored, expected),
        f"its shape is {describe(shape)}, but the net needs {describe(expected)}",
    )
    require(
        values.size == math.prod(shape) and all(0 <= dim < 2**31 for dim in shape),
        f"its shape is {describe(shape)}, but it holds {values.size} values",
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32, copy=False).reshape(expected)


def packed(values: NDArray[np.floating]) -> PackedBlob:
    return PackedBlob(shape={"dim": values.shape}, data=[values.astype("<f4").tobytes()])
