"""Image files as arrays of (channels, height, width), in BGR, decoded as Caffe does it."""

import os
import re
from pathlib import Path

import cv2
import numpy as np

from caffelike import glog
from caffelike.data import Image
from caffelike.errors import InputError, error_context, require

JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
# EXIF's entry for an orientation other than upright, in either byte order.
_TURNING = re.compile(rb"\x12\x01[\3\4]\0\x01\0\0\0[\2-\10]|\x01\x12\0\x03\0\0\0\x01\0[\2-\10]")


def read(
    path: str, colour: bool, size: tuple[int, int] = (0, 0), content: bytes | None = None
) -> Image:
    """`content` is that of the file, if it has been read before."""
    with error_context(path):
        image = decode(content or Path(path).read_bytes(), colour, path)
    return resize(image, *size) if all(size) else image


def read_both_ways(path: str, colour: bool) -> list[Image]:
    """The image upright and then as it is stored, or only once if no EXIF tag turns it."""
    with error_context(path):
        content = Path(path).read_bytes()
        ways: list[bool | None] = [True, False] if is_turned(content) else [None]
        return [decode(content, colour, path, upright) for upright in ways]


def decode(content: bytes, colour: bool | None, name: str, upright: bool | None = None) -> Image:
    """With `colour` None, the image keeps the channels that it has.

    `upright` turns it by its EXIF tag. Caffe does that only to a JPEG whose channels it sets.
    """
    require(content, "the image is empty")
    is_jpeg = content.startswith(JPEG_START)
    turns = is_jpeg and colour is not None if upright is None else upright
    if colour is None:
        flags = cv2.IMREAD_ANYCOLOR if turns else cv2.IMREAD_UNCHANGED
    else:
        flags = cv2.IMREAD_COLOR if colour else cv2.IMREAD_GRAYSCALE
        flags |= 0 if turns else cv2.IMREAD_IGNORE_ORIENTATION
    pixels = _decode(content, flags)
    if pixels is None and is_jpeg and (pixels := _decode(content + _JPEG_END, flags)) is not None:
        glog.warn(f"{name} is cut short; as in Caffe, the rest of the picture is grey")
    if pixels is None:
        raise InputError("it is not an image, or it is damaged")
    require(pixels.dtype == np.uint8, f"the image holds {pixels.dtype}, not bytes")
    return _planes(pixels)


def _decode(content: bytes, flags: int) -> Image | None:
    try:
        return cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error:
        return None


def is_turned(content: bytes) -> bool:
    """Whether the file's EXIF tag turns or mirrors it."""
    head = content[: 1 << 17]
    if not ((b"Exif" in head or b"eXIf" in head) and _TURNING.search(head)):
        return False
    small = cv2.IMREAD_REDUCED_GRAYSCALE_8  # The entry may be only that of a thumbnail.
    stored = _decode(content, small | cv2.IMREAD_IGNORE_ORIENTATION)
    return not np.array_equal(_decode(content, small), stored)  # type: ignore[arg-type]


def resize(image: Image, height: int, width: int, method: int = cv2.INTER_LINEAR) -> Image:
    require(height * width < 2**30, f"an image cannot be resized to {height} x {width}")
    return _planes(cv2.resize(image.transpose(1, 2, 0), (width, height), interpolation=method))


def has_signature(path: str) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    return os.path.isfile(path) and cv2.haveImageReader(os.fsencode(path))  # type: ignore[arg-type]


def can_encode(kind: str) -> bool:
    return kind.isascii() and kind.isalnum() and cv2.haveImageWriter(f".{kind}")


def encode(image: Image, kind: str) -> bytes:
    require(can_encode(kind), f"images cannot be encoded as {kind!r}")
    return cv2.imencode(f".{kind}", image.transpose(1, 2, 0))[1].tobytes()


def _planes(pixels: Image) -> Image:
    return np.atleast_3d(pixels).transpose(2, 0, 1)
