"""What pycaffe's plain Python needs, from the libraries that real pycaffe used."""

from __future__ import absolute_import, division

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from .link import InputError, client, run

_pool = descriptor_pool.DescriptorPool()
_file = descriptor_pb2.FileDescriptorProto.FromString(client.schema)
_pool.Add(_file)
_factory = message_factory.MessageFactory(_pool)
SCHEMA = _pool.FindFileByName(_file.name)


class ShapeError(InputError, ValueError):
    """Scripts catch pycaffe's as a ValueError."""


def require(condition, message):
    if not condition:
        raise InputError(message)


def did_you_mean(word, names):
    return run("support.did_you_mean", word, list(names))


def message_class(descriptor):
    kind = (getattr(message_factory, "GetMessageClass", None) or _factory.GetPrototype)(descriptor)
    kind.__module__ = "caffe.proto.caffe_pb2"  # For pickle.
    return kind


def load_image(filename, color=True):
    """From 0 to 1, in RGB or as one channel of grey."""
    import skimage.io  # It takes a while to import.

    image = np.atleast_3d(skimage.img_as_float(skimage.io.imread(filename, not color)))
    image = image.repeat(3, axis=2) if color and image.shape[2] == 1 else image[..., :3]
    return image.astype(np.float32)


def resize(image, output_shape, order=1, mode="constant", **options):
    """That mode is the default of 2017, and to name it avoids a warning."""
    import skimage.transform

    return skimage.transform.resize(image, output_shape, order, mode, **options)


def resize_image(im, new_dims, interp_order=1):
    """pycaffe resizes grey and colour images in one way, and all others in another."""
    if im.shape[-1] not in (1, 3):
        import scipy.ndimage

        factors = list(np.array(new_dims) / im.shape[:2]) + [1]
        return scipy.ndimage.zoom(im, factors, order=interp_order).astype(np.float32)
    # scikit-image takes only values up to 1.
    lowest, span = im.min(), im.max() - im.min()
    scaled = (im - lowest) / span if span else np.zeros(im.shape)
    return (resize(scaled, new_dims, interp_order) * span + lowest).astype(np.float32)
