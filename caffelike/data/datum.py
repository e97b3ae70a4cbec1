"""Datum records to and from images."""

import re

import numpy as np
from google.protobuf.message import DecodeError

from caffelike.data import Image, Record
from caffelike.errors import InputError
from caffelike.formats.blobs import describe
from caffelike.formats.schema import Datum

# Caffe writes channels, height, width and the length of `data`, each as a tag and a varint.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_HEAD = re.compile(rb"(\x08%s\x10%s\x18%s)\x22(%s)" % ((_VARINT,) * 4))
_LEAST_VIEWED_BYTES = 1 << 15  # Protobuf copies a smaller record faster than we find its pixels.


def describe_record(database: str, key: bytes) -> str:
    return f"{database}, record {key.decode(errors='backslashreplace')!r}"


def is_encoded(content: bytes) -> bool:
    try:
        return bool(Datum.FromString(content).encoded)
    except DecodeError:
        return False


def label_of(record: Record, database: str) -> int:
    try:
        return int(Datum.FromString(record[1]).label)
    except DecodeError:
        return decode(record, database)[1]  # It has the message.


def decode(record: Record, database: str, colour: bool | None = None) -> tuple[Image, int]:
    """`colour` forces an encoded image into colour or grey."""
    key, content = record
    try:
        if len(content) >= _LEAST_VIEWED_BYTES and (viewed := _view(content)):
            return viewed
        datum = Datum.FromString(bytes(content))
        if datum.encoded:
            from caffelike.data import images  # OpenCV takes a while to import.

            return images.decode(datum.data, colour, describe_record(database, key)), datum.label
        return _unpack(datum), datum.label
    except DecodeError:
        reason = "it is not a Datum, or it is cut short"
    except InputError as error:
        reason = str(error)
    raise InputError(f"{describe_record(database, key)}: {reason}")


def _view(content: bytes) -> tuple[Image, int] | None:
    """The pixels where they lie, and the label, if the record is raw and as Caffe writes it."""
    if not (head := _HEAD.match(content)):
        return None
    count = sum((byte & 127) << 7 * place for place, byte in enumerate(head[2]))
    end = head.end() + count
    rest = Datum.FromString(head[1] + content[end:])
    shape = channels, height, width = rest.channels, rest.height, rest.width
    is_whole = min(shape) > 0 and count == channels * height * width and end <= len(content)
    if not is_whole or rest.encoded or rest.HasField("data"):
        return None
    return np.ndarray(shape, np.uint8, content, head.end()), rest.label


def _unpack(datum: Datum) -> Image:
    shape = channels, height, width = datum.channels, datum.height, datum.width
    pixels = datum.data
    count = len(pixels) or len(datum.float_data)
    if min(shape) <= 0 or count != channels * height * width:
        raise InputError(f"its shape is {describe(shape)}, but it holds {count} values")
    if pixels:
        return np.ndarray(shape, np.uint8, pixels)
    return np.array(datum.float_data, np.float32).reshape(shape)


def encode(image: Image, label: int | None = None, **fields: object) -> bytes:
    """Of bytes or of floats, as the image is."""
    channels, height, width = image.shape
    datum = Datum(channels=channels, height=height, width=width, label=label, **fields)
    if image.dtype == np.uint8:
        datum.data = image.tobytes()
        return bytes(datum.SerializeToString())
    # As protobuf writes float_data, each value after its tag, but without a list of them.
    floats = np.empty(image.size, [("tag", "u1"), ("value", "<f4")])
    floats["tag"], floats["value"] = Datum.FLOAT_DATA_FIELD_NUMBER << 3 | 5, image.ravel()
    return bytes(datum.SerializeToString()) + floats.tobytes()
