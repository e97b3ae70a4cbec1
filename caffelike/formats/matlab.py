"""Writing MATLAB's MAT files, of level 5."""

import struct

from caffelike.formats.blobs import Array

_HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
_INT8, _INT32, _UINT32, _SINGLE, _MATRIX = 1, 5, 6, 7, 14


def chunks(name: str, values: Array) -> list[bytes]:
    """A file with one variable, in single precision."""
    matrix = (
        _element(_UINT32, struct.pack("<II", _SINGLE, 0))
        + _element(_INT32, struct.pack(f"<{values.ndim}i", *values.shape))
        + _element(_INT8, name.encode())
        + _element(_SINGLE, values.astype("<f4", copy=False).tobytes("F"))
    )
    return [_HEADER, _element(_MATRIX, matrix)]


def _element(kind: int, content: bytes) -> bytes:
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)
