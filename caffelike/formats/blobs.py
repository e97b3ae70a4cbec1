"""BlobProto to and from NumPy, by way of packed bytes: element by element is 30 times slower."""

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


def shape_of(blob: BlobProto) -> Shape:
    if _is_legacy(blob):
        return tuple(getattr(blob, axis) for axis in _LEGACY_AXES)
    return tuple(blob.shape.dim)


def _is_legacy(blob: BlobProto) -> bool:
    return any(blob.HasField(axis) for axis in _LEGACY_AXES)


def fits(blob: BlobProto, shape: Shape) -> bool:
    """A legacy blob always has four axes, and may begin with more ones than `shape`."""
    return shape_of(blob) == ((1,) * (4 - len(shape)) if _is_legacy(blob) else ()) + shape


def to_array(blob: BlobProto, expected: Shape | None = None) -> Array:
    shape = shape_of(blob)
    if expected is None:
        expected = shape
    require(
        fits(blob, expected),
        f"its shape is {describe(shape)}, but the net needs {describe(expected)}",
    )
    packed = PackedBlob.FromString(blob.SerializeToString())
    doubles = packed.double_data
    values = np.frombuffer(doubles, "<f8") if doubles else np.frombuffer(packed.data, "<f4")
    require(
        values.size == math.prod(shape) and min(shape, default=0) >= 0,
        f"its shape is {describe(shape)}, but it holds {values.size} values",
    )
    return values.astype(np.float32).reshape(expected)


def from_array(data: Array, diff: Array | None = None) -> BlobProto:
    packed = PackedBlob(data=data.astype("<f4", copy=False).tobytes())
    if diff is not None:
        packed.diff = diff.astype("<f4", copy=False).tobytes()
    blob = BlobProto.FromString(packed.SerializeToString())
    if data.ndim:
        blob.shape.dim.extend(data.shape)
    return blob
