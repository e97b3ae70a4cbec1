"""The idx files in which MNIST and its relatives are published."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from caffelike.errors import InputError, error_context, require

_UNSIGNED_BYTES = b"\0\0\x08"


def read(path: str, axes: int) -> NDArray[np.uint8]:
    """Read an array of bytes: images have three axes, labels one. A .gz file is unpacked."""
    with error_context(path):
        content = Path(path).read_bytes()
        try:
            content = gzip.decompress(content) if path.endswith(".gz") else content
        except (EOFError, zlib.error):
            raise InputError("the gzip file is damaged or cut short") from None
        start = 4 + 4 * axes
        require(
            content.startswith(_UNSIGNED_BYTES + bytes([axes])) and len(content) >= start,
            f"this is not an idx file of {'labels' if axes == 1 else 'images'}",
        )
        shape = np.frombuffer(content[4:start], ">u4").tolist()
        count = math.prod(shape)
        require(count, "the file holds no items")
        require(len(content) - start >= count, f"the file is too short for its {shape[0]} items")
        return np.frombuffer(content, np.uint8, count, start).reshape(shape)
