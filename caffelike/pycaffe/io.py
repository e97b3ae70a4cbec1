"""`caffe.io`: images, which are height x width x channels, and arrays to and from messages."""

from __future__ import absolute_import, division

import numpy as np

from .proto import caffe_pb2
from .support import ShapeError, require
from .support import load_image as load_image
from .support import resize as resize
from .support import resize_image as resize_image

MYPY = False
if MYPY:
    from collections.abc import Iterable, Sequence
    from typing import Any

    from .support import Numbers


def blobproto_to_array(blob, return_diff=False):
    # type: (Any, bool) -> Numbers
    axes = ("num", "channels", "height", "width")
    is_legacy = any(map(blob.HasField, axes))
    shape = [getattr(blob, axis) for axis in axes] if is_legacy else list(blob.shape.dim)
    return np.array(blob.diff if return_diff else blob.data, float).reshape(shape)


def array_to_blobproto(arr, diff=None):
    # type: (Numbers, Numbers | None) -> Any
    blob = caffe_pb2.BlobProto()
    blob.shape.dim.extend(arr.shape)
    _add_floats(blob, "data", arr)
    if diff is not None:
        _add_floats(blob, "diff", diff)
    return blob


def _add_floats(message, field, values):
    # type: (Any, str, Numbers) -> None
    """Without a list of them: packed floats are stored as bytes are, but for the tag in front."""
    as_bytes = caffe_pb2.Datum(data=np.asarray(values, "<f4").tobytes()).SerializeToString()
    tag = message.DESCRIPTOR.fields_by_name[field].number << 3 | 2
    message.MergeFromString(bytes(bytearray([tag])) + as_bytes[1:])


def arraylist_to_blobprotovector_str(arraylist):
    # type: (Iterable[Numbers]) -> bytes
    vector = caffe_pb2.BlobProtoVector(blobs=list(map(array_to_blobproto, arraylist)))
    return bytes(vector.SerializeToString())


def blobprotovector_str_to_arraylist(str):
    # type: (bytes) -> list[Numbers]
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def array_to_datum(arr, label=None):
    # type: (Numbers, int | None) -> Any
    if arr.ndim != 3:
        raise ShapeError("a Datum holds channels x height x width, not {}".format(arr.shape))
    datum = caffe_pb2.Datum()
    datum.channels, datum.height, datum.width = arr.shape
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        _add_floats(datum, "float_data", arr)
    if label is not None:
        datum.label = int(label)
    return datum


def datum_to_array(datum):
    # type: (Any) -> Numbers
    pixels = datum.data
    values = np.frombuffer(pixels, np.uint8).copy() if pixels else np.array(datum.float_data, float)
    return values.reshape(datum.channels, datum.height, datum.width)


def flip_image(im, scale=128, is_flow=False):
    # type: (Numbers, float, bool) -> Numbers
    """LRCN's mirrored view. The first channel of optical flow changes its direction, in place."""
    if is_flow:
        im[..., 0] = scale - im[..., 0]
    return im[:, ::-1]


def oversample(images, crop_dims, flow=False):
    # type: (Sequence[Numbers], Sequence[int], bool) -> Numbers
    """Ten crops of each image: the corners and the centre, and then those five mirrored."""
    height, width = map(int, crop_dims)
    crops = []  # type: list[Numbers]
    for image in images:
        rows, columns = image.shape[0] - height, image.shape[1] - width
        if min(rows, columns) < 0:
            raise ShapeError(
                "an image of {} has no crops of {} x {}".format(image.shape, height, width)
            )
        places = [(0, 0), (0, columns), (rows, 0), (rows, columns), (rows // 2, columns // 2)]
        five = [image[top : top + height, left : left + width] for top, left in places]
        crops += five + [flip_image(crop.astype(np.float32), 1, flow) for crop in five]
    return np.array(crops, np.float32)


class Transformer(object):
    """Turns images into a net's inputs and back. `inputs` holds the shape of each input blob."""

    def __init__(self, inputs):
        # type: (dict[str, Sequence[int]]) -> None
        self.inputs = inputs
        # In the order in which they act.
        self.transpose = {}  # type: dict[str, Sequence[int]]
        self.channel_swap = {}  # type: dict[str, Sequence[int]]
        self.raw_scale = {}  # type: dict[str, float]
        self.mean = {}  # type: dict[str, Numbers]
        self.input_scale = {}  # type: dict[str, float]
        self.is_flow = {}  # type: dict[str, bool]

    def _item_shape(self, name):
        # type: (str) -> tuple[int, ...]
        require(
            name in self.inputs, "{!r} is not one of the inputs {}".format(name, list(self.inputs))
        )
        return tuple(self.inputs[name])[1:]

    def set_transpose(self, in_, order):
        # type: (str, Sequence[int]) -> None
        axes = len(self._item_shape(in_))
        require(
            len(order) == axes, "{} does not order the {} axes of {!r}".format(order, axes, in_)
        )
        self.transpose[in_] = order

    def set_channel_swap(self, in_, order):
        # type: (str, Sequence[int]) -> None
        count = self._item_shape(in_)[0]
        require(
            len(order) == count,
            "{} does not order the {} channels of {!r}".format(order, count, in_),
        )
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_, scale):
        # type: (str, float) -> None
        self._item_shape(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_, scale):
        # type: (str, float) -> None
        self._item_shape(in_)
        self.input_scale[in_] = scale

    def set_is_flow(self, in_, is_flow):
        # type: (str, bool) -> None
        """LRCN's, which only notes it."""
        self._item_shape(in_)
        self.is_flow[in_] = is_flow

    def set_mean(self, in_, mean):
        # type: (str, Numbers) -> None
        """A value for each channel, or an image, which is resized if need be."""
        item = self._item_shape(in_)
        planes = mean[:, None, None] if mean.ndim == 1 else mean[None] if mean.ndim == 2 else mean
        if planes.ndim != 3 or len(planes) != item[0]:
            raise ShapeError(
                "a mean of {} does not fit {!r}, whose items are {}".format(mean.shape, in_, item)
            )
        if mean.ndim > 1 and planes.shape != item:
            planes = resize_image(planes.transpose(1, 2, 0), item[1:]).transpose(2, 0, 1)
        self.mean[in_] = planes

    def preprocess(self, in_, data):
        # type: (str, Numbers) -> Numbers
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

    def deprocess(self, in_, data):
        # type: (str, Numbers) -> Numbers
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
