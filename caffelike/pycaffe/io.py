"""`caffe.io`: images, which are height x width x channels, and arrays to and from messages."""

import os
import sys
import traceback
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from caffelike.compat.project import version_of
from caffelike.data.datum import encode as encode_datum
from caffelike.errors import InputError, require
from caffelike.formats import binary, blobs
from caffelike.pycaffe import process, resampling
from caffelike.pycaffe.proto import caffe_pb2

Numbers = NDArray[Any]

_LUMINANCE = (0.2125, 0.7154, 0.0721)  # scikit-image's, of red, green and blue.


class ShapeError(InputError, ValueError):
    """Scripts catch pycaffe's as a ValueError."""


def blobproto_to_array(blob: Any, return_diff: bool = False) -> Numbers:
    shape = blobs.parse(memoryview(blob.SerializeToString())).shape
    return np.array(blob.diff if return_diff else blob.data, float).reshape(shape)


def array_to_blobproto(arr: Numbers, diff: Numbers | None = None) -> Any:
    return caffe_pb2.BlobProto.FromString(b"".join(binary.blob_chunks(arr, diff)))


def arraylist_to_blobprotovector_str(arraylist: Iterable[Numbers]) -> bytes:
    vector = caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist))
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(str: bytes) -> list[Numbers]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def array_to_datum(arr: Numbers, label: int | None = None) -> Any:
    if arr.ndim != 3:
        raise ShapeError(f"a Datum holds channels x height x width, not {arr.shape}")
    return caffe_pb2.Datum.FromString(encode_datum(arr, None if label is None else int(label)))


def datum_to_array(datum: Any) -> Numbers:
    pixels = datum.data
    values = np.frombuffer(pixels, np.uint8).copy() if pixels else np.array(datum.float_data, float)
    return values.reshape(datum.channels, datum.height, datum.width)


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
    if im.shape[-1] in (1, 3) and _is_called_by_python_2():
        lowest, size = float(im.min()), [int(length) for length in new_dims[:2]]
        resized = resampling.resample(
            im.astype(float) - lowest, size, interp_order, resampling.by_areas_unblurred
        )
        return np.asarray((resized + lowest).clip(lowest, im.max()), np.float32)
    if im.shape[-1] in (1, 3):
        return resize(im.astype(float), new_dims, interp_order).astype(np.float32)
    require(im.ndim == 3, f"an image is height x width x channels, not {im.shape}")
    size = [round(length) for length in new_dims]
    resized = resampling.resample(im, size, interp_order, resampling.by_points)
    if im.dtype.kind in "iu":
        resized = np.trunc(resized + np.copysign(0.5, resized))
        resized = resized.clip(np.iinfo(im.dtype).min, np.iinfo(im.dtype).max)
    return resized.astype(np.float32)


def _is_called_by_python_2() -> bool:
    versions = (version_of(frame.f_globals) for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(filter(None, versions), None) == 2


def flip_image(im: Numbers, scale: float = 128, is_flow: bool = False) -> Numbers:
    """LRCN's mirrored view. The first channel of optical flow changes its direction, in place."""
    if is_flow:
        im[..., 0] = scale - im[..., 0]
    return im[:, ::-1]


def oversample(images: Sequence[Numbers], crop_dims: Sequence[int], flow: bool = False) -> Numbers:
    """Ten crops of each image: the corners and the centre, and then those five mirrored."""
    height, width = map(int, crop_dims)
    crops: list[Numbers] = []
    for image in images:
        rows, columns = image.shape[0] - height, image.shape[1] - width
        if min(rows, columns) < 0:
            raise ShapeError(f"an image of {image.shape} has no crops of {height} x {width}")
        places = [(0, 0), (0, columns), (rows, 0), (rows, columns), (rows // 2, columns // 2)]
        five = [image[top : top + height, left : left + width] for top, left in places]
        crops += five + [flip_image(crop.astype(np.float32), 1, flow) for crop in five]
    return np.array(crops, np.float32)


class Transformer:
    """Turns images into a net's inputs and back. `inputs` holds the shape of each input blob."""

    def __init__(self, inputs: dict[str, Sequence[int]]) -> None:
        self.inputs = inputs
        # In the order in which they act.
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, Numbers] = {}
        self.input_scale: dict[str, float] = {}
        self.is_flow: dict[str, bool] = {}

    def _item_shape(self, name: str) -> tuple[int, ...]:
        require(name in self.inputs, f"{name!r} is not one of the inputs {list(self.inputs)}")
        return tuple(self.inputs[name])[1:]

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        axes = len(self._item_shape(in_))
        require(len(order) == axes, f"{order} does not order the {axes} axes of {in_!r}")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        count = self._item_shape(in_)[0]
        require(len(order) == count, f"{order} does not order the {count} channels of {in_!r}")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        self._item_shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        self._item_shape(in_)
        self.input_scale[in_] = scale

    def set_is_flow(self, in_: str, is_flow: bool) -> None:
        """LRCN's, which only notes it."""
        self._item_shape(in_)
        self.is_flow[in_] = is_flow

    def set_mean(self, in_: str, mean: Numbers) -> None:
        """A value for each channel, or an image, which is resized if need be."""
        item = self._item_shape(in_)
        planes = mean[:, None, None] if mean.ndim == 1 else mean[None] if mean.ndim == 2 else mean
        if planes.ndim != 3 or len(planes) != item[0]:
            raise ShapeError(f"a mean of {mean.shape} does not fit {in_!r}, whose items are {item}")
        if mean.ndim > 1 and planes.shape != item:
            planes = resize_image(planes.transpose(1, 2, 0), item[1:]).transpose(2, 0, 1)
        self.mean[in_] = planes

    def preprocess(self, in_: str, data: Numbers) -> Numbers:
        size, values = self._item_shape(in_)[1:], np.array(data, np.float32)
        if values.shape[:2] != size:
            values = resize_image(values, size)
        values = values.transpose(self.transpose.get(in_, range(values.ndim)))
        if in_ in self.channel_swap:
            values = values[list(self.channel_swap[in_])]
        values *= self.raw_scale.get(in_, 1)
        values -= self.mean.get(in_, 0)
        values *= self.input_scale.get(in_, 1)
        return values

    def deprocess(self, in_: str, data: Numbers) -> Numbers:
        """Of one item, with or without its batch axis. The size stays that of the blob."""
        axes = len(self._item_shape(in_))
        keeps_axes = in_ in self.transpose and data.squeeze().ndim < axes <= data.ndim
        values = np.array(data.reshape(data.shape[-axes:]) if keeps_axes else data.squeeze())
        values /= self.input_scale.get(in_, 1)
        if in_ in self.mean:
            values += self.mean[in_].reshape(self.mean[in_].shape[-values.ndim :])
        values /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            values = values[np.argsort(self.channel_swap[in_])]
        return values.transpose(np.argsort(self.transpose.get(in_, range(values.ndim))))
