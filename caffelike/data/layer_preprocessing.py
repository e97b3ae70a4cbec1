"""The preprocessing that a data layer does, read from its settings and from its data."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from caffelike import glog
from caffelike.data import Image, labels, lists
from caffelike.data.database import open_database
from caffelike.data.preprocessing import NO_MEAN, Preprocessing, read_mean
from caffelike.data.survey import SAMPLED_IMAGES, first_images
from caffelike.errors import InputError
from caffelike.formats.blobs import Array, Shape
from caffelike.formats.dialect import added_fields
from caffelike.formats.schema import LayerParameter, TransformationParameter
from caffelike.paths import Paths

_IMAGE_LAYERS = ("Data", "ImageData", "WindowData")
# Caffe takes a transform_param in these too, and does nothing with it.
_UNTRANSFORMED = ("Input", "MemoryData", "DummyData", "HDF5Data", "Python")


def of_layer(layer: LayerParameter, net: Iterable[LayerParameter], paths: Paths) -> Preprocessing:
    """The labels may also come from the data of the `net`'s other phases."""
    sources = [path for path, top in labels.sources_of(net, paths) if top in layer.top]
    known = Preprocessing(labels=labels.names_beside(sources) or None)
    is_forks = layer.HasField("transform_param") and layer.type not in _UNTRANSFORMED
    if not (layer.type in _IMAGE_LAYERS or is_forks):
        return known
    param, sample = layer.transform_param, _sample(layer, paths)
    if any(image.dtype != np.uint8 for image in sample):  # Whoever stored them prepared them.
        return known
    mean = np.array(param.mean_value, np.float32).reshape(-1, 1, 1) if param.mean_value else NO_MEAN
    crops = bool(param.crop_size) and layer.type != "WindowData"
    return replace(
        known,
        mean=find_mean(param.mean_file, paths) if param.mean_file else mean,
        scale=layer.window_data_param.scale if layer.type == "WindowData" else param.scale,
        resize=_size_before_crop(layer, sample) if crops else None,
        crops=crops,
        omitted=[name for name in added_fields(param) if name not in _without_effect(param)],
    )


def _without_effect(param: TransformationParameter) -> list[str]:
    """SSD's fields that only augment, and its resizing where that is to the input's size."""
    resize = param.resize_param
    is_plain = resize.resize_mode == resize.WARP and not (param.crop_size or param.crop_h)
    return [
        "distort_param",
        "expand_param",
        "emit_constraint",
        *(["resize_param"] if is_plain else []),
    ]


def find_mean(written: str, paths: Paths) -> Array | str:
    """The name stands for a file that is not at hand."""
    with suppress(InputError):
        return read_mean(paths.find(written))
    return written


def _sample(layer: LayerParameter, paths: Paths) -> list[Image]:
    """The first images, if they are at hand and can tell more than the settings do."""
    listed = layer.image_data_param
    with suppress(InputError), glog.collected_warnings():
        if layer.type == "Data":
            count = SAMPLED_IMAGES if layer.transform_param.crop_size else 1
            return first_images(open_database(paths.find(layer.data_param.source)), count)
        if layer.type == "ImageData" and layer.transform_param.crop_size and not listed.new_height:
            from caffelike.data import images  # OpenCV takes a while to import.

            source = paths.find(listed.source)
            names = lists.read_image_list(source, labels_optional=True)[0]
            written = [listed.root_folder + name for name in names]
            files = paths.find_all(written, os.path.dirname(source))
            return [images.read(file, False) for file in files[:SAMPLED_IMAGES]]
    return []


def _size_before_crop(layer: LayerParameter, sample: list[Image]) -> Shape | None:
    """Stored images of one size, or of one shorter side, were resized to it."""
    listed, sizes = layer.image_data_param, {image.shape[1:] for image in sample}
    if listed.new_height:
        return listed.new_height, listed.new_width
    if layer.type in ("ImageSegData", "ImageLabelmapData"):  # They crop images of any size.
        return ()
    if len(sizes) < 2:
        return next(iter(sizes), None)
    sides = set(map(min, sizes))
    return tuple(sides) if len(sides) == 1 else ()
