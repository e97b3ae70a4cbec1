"""Stored blobs as NumPy arrays, by way of packed bytes: element by element takes minutes."""

import math

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import require
from caffelike.formats.schema import BlobProto, PackedBlob

Array = NDArray[np.float32]
Shape = tuple[int, ...]

_LEGACY_AXES = ("num", "channels", "height", "width")


def describe(shape: Shape) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def shape_of(blob: BlobProto | PackedBlob) -> Shape:
    if _is_legacy(blob):
        return tuple(getattr(blob, axis) for axis in _LEGACY_AXES)
    return tuple(blob.shape.dim)


def _is_legacy(blob: BlobProto | PackedBlob) -> bool:
    return any(blob.HasField(axis) for axis in _LEGACY_AXES)


def fits(blob: BlobProto | PackedBlob, shape: Shape) -> bool:
    """A legacy blob always has four axes, and may begin with more ones than `shape`."""
    return shape_of(blob) == ((1,) * (4 - len(shape)) if _is_legacy(blob) else ()) + shape


def to_array(blob: BlobProto | PackedBlob, expected: Shape | None = None) -> Array:
    shape = shape_of(blob)
    if expected is None:
        expected = shape
    require(
        fits(blob, expected),
        f"its shape is {describe(shape)}, but the net needs {describe(expected)}",
    )
    values = _values(blob)
    require(
        values.size == math.prod(shape) and min(shape, default=0) >= 0,
        f"its shape is {describe(shape)}, but it holds {values.size} values",
    )
    return values.astype(np.float32, copy=False).reshape(expected)


def packed(values: NDArray[np.floating]) -> PackedBlob:
    return PackedBlob(shape={"dim": values.shape}, data=[values.astype("<f4").tobytes()])


def _values(blob: BlobProto | PackedBlob) -> NDArray[np.floating]:
    """Read-only, since they are a view of the bytes."""
    if isinstance(blob, PackedBlob) and not (blob.data or blob.double_data):
        blob = BlobProto.FromString(blob.SerializeToString())  # The floats may be unpacked.
    if isinstance(blob, BlobProto):
        blob = PackedBlob.FromString(blob.SerializeToString())
    content = b"".join(blob.double_data or blob.data)
    kind = np.dtype("<f8" if blob.double_data else "<f4")
    return np.frombuffer(content, kind, len(content) // kind.itemsize)
