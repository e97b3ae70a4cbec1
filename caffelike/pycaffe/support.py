"""What pycaffe's plain Python needs of today's libraries. client/caffe has the old Pythons' own."""

import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message_factory import GetMessageClass as message_class  # noqa: N813
from numpy.typing import NDArray

from caffelike.errors import InputError, did_you_mean, require
from caffelike.formats import schema
from caffelike.pycaffe import process, resampling

__all__ = ["InputError", "did_you_mean", "message_class", "require"]

Numbers = NDArray[Any]

SCHEMA = schema.superset.FindMessageTypeByName("caffe.NetParameter").file
_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's, of red, green and blue.


class ShapeError(InputError, ValueError):
    """Scripts catch pycaffe's as a ValueError."""


def load_image(filename: process.FileName | BinaryIO, color: bool = True) -> Numbers:
    """From 0 to 1, in RGB or as one channel of grey."""
    import cv2  # It takes a while to import.

    if isinstance(filename, str | bytes | os.PathLike):
        path = process.state.paths.mapped(os.fsdecode(filename))
        content = np.fromfile(path, np.uint8)
    else:
        path, content = "what the open file holds", np.frombuffer(filename.read(), np.uint8)
    pixels = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if content.size else None
    if pixels is None:
        raise ShapeError(f"{path} is not an image, or it is damaged")
    image = np.atleast_3d(pixels / (np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1))  # type: ignore[type-var]
    if image.shape[2] == 1:
        return image.repeat(3 if color else 1, axis=2).astype(np.float32)
    rgb, opacity = image[..., 2::-1], image[..., 3:]
    if color:
        return rgb.astype(np.float32, order="C")
    on_white = 1 - opacity * (1 - rgb) if opacity.size else rgb
    return np.asarray((on_white @ _LUMINANCE)[..., None], np.float32)


def resize(image: Numbers, output_shape: Sequence[int], order: int = 1) -> Numbers:
    """scikit-image's, which scripts reach through this module. Bytes are scaled to 0 to 1."""
    require(order in range(6), f"the order of interpolation is from 0 to 5, not {order}")
    values = image / np.iinfo(image.dtype).max if image.dtype.kind == "u" else image
    size = [int(length) for length in output_shape[:2]]
    resized = resampling.resample(values, size, order, resampling.by_areas)
    return resized.clip(values.min(), values.max()).astype(np.result_type(values, np.float32))


def resize_image(im: Numbers, new_dims: Sequence[int], interp_order: int = 1) -> Numbers:
    """pycaffe resizes grey and colour images in one way, and all others in another."""
    if im.shape[-1] in (1, 3):
        return resize(im.astype(float), new_dims, interp_order).astype(np.float32)
    require(im.ndim == 3, f"an image is height x width x channels, not {im.shape}")
    size = [round(length) for length in new_dims]
    resized = resampling.resample(im, size, interp_order, resampling.by_points)
    if im.dtype.kind in "iu":
        resized = np.trunc(resized + np.copysign(0.5, resized))
        resized = resized.clip(np.iinfo(im.dtype).min, np.iinfo(im.dtype).max)
    return resized.astype(np.float32)
