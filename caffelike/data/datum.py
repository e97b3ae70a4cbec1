"""Datum records to and from images, which are arrays of (channels, height, width)."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from caffelike.errors import InputError
from caffelike.formats.blobs import describe
from caffelike.formats.schema import Datum

Image = NDArray[Any]


def decode(record: bytes) -> tuple[Image, int]:
    try:
        datum = Datum.FromString(record)
    except DecodeError:
        raise InputError("it is not a Datum, or it is cut short") from None
    if datum.encoded:
        raise InputError("encoded images are not supported yet")
    shape = channels, height, width = datum.channels, datum.height, datum.width
    pixels = datum.data
    count = len(pixels) or len(datum.float_data)
    if min(shape) <= 0 or count != channels * height * width:
        raise InputError(f"its shape is {describe(shape)}, but it holds {count} values")
    if pixels:
        return np.ndarray(shape, np.uint8, pixels), datum.label
    return np.array(datum.float_data, np.float32).reshape(shape), datum.label


def encode(image: NDArray[np.uint8], label: int) -> bytes:
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, data=image.tobytes(), label=label)
    return bytes(datum.SerializeToString())
