"""The source of each data layer type: `form(layer)` gives an expression for its endless batches."""

import os
from contextlib import suppress
from typing import Any

from caffelike import glog
from caffelike.data import lists
from caffelike.errors import InputError
from caffelike.export.port.fillers import filler_call
from caffelike.export.port.syntax import Source, call, literal
from caffelike.export.registry import Forms
from caffelike.formats.schema import FillerParameter
from caffelike.paths import Paths

LOADERS = Forms("data loader in train.py")


def _found(paths: Paths, written: str) -> str:
    """Where it is, or else where it would be."""
    with suppress(InputError):
        return paths.find(written)
    return paths.mapped(written)


def located(paths: Paths, written: str) -> Source:
    return Source(f"ROOT / {literal(_found(paths, written))}")


def _prefixes(layer: Any, folder: str = "") -> dict[str, tuple[str, str]]:
    """What a listed name must get at its start to lead to its file, and what it must lose."""
    written, found = "", layer.paths.mapped(folder)
    with suppress(InputError), glog.collected_warnings():
        source = layer.paths.find(layer.param.source)
        if layer.spec.type == "HDF5Data":
            name = lists.read_text(source).split()[0]
        else:
            name = lists.read_image_list(source, labels_optional=True)[0][0]
        written, found = name.replace("\\", "/"), layer.paths.mapped(folder + name)
        [found] = layer.paths.find_all([folder + name], os.path.dirname(source))
    # The names of a list all move alike, so what is left of one holds for all.
    while written and written[-1:] == found[-1:]:
        written, found = written[:-1], found[:-1]
    return {"prefix": (found, ""), "written_prefix": (written, "")}


def _transform(layer: Any) -> Source:
    param = layer.spec.transform_param
    mean = call("read_blob", located(layer.paths, param.mean_file)) if param.mean_file else None
    return call(
        "Transform",
        mean_values=(list(param.mean_value), []),
        mean_image=(mean, None),
        scale=(param.scale, 1),
        crop=(param.crop_size, 0),
        random_crop=(bool(param.crop_size and layer.in_train_phase), False),
        mirror=(param.mirror, False),
    )


def _batches(layer: Any, examples: Source) -> str:
    size, labelled = layer.param.batch_size, len(layer.spec.top) > 1
    return call(
        "image_batches", examples, _transform(layer), size=(size, None), labelled=(labelled, True)
    )


@LOADERS("Data")
def database(layer: Any) -> str:
    param, transform = layer.param, layer.spec.transform_param
    backend = param.DB.Name(param.backend).lower()
    records = call(f"{backend}_records", located(layer.paths, param.source))
    if hasattr(layer, "reader") and not layer.reader.is_encoded:
        return _batches(layer, call("map", Source("unpack_datum"), records))
    colour = "COLOR" if transform.force_color else "GRAYSCALE" * transform.force_gray
    flags = Source(f"cv2.IMREAD_{colour}") if colour else None
    return _batches(layer, call("decode_datums", records, flags=(flags, None)))


@LOADERS("ImageData")
def image_list(layer: Any) -> str:
    param = layer.param
    examples = call(
        "listed_images",
        located(layer.paths, param.source),
        **_prefixes(layer, param.root_folder),
        flags=(None if param.is_color else Source("cv2.IMREAD_GRAYSCALE"), None),
        size=((param.new_height, param.new_width), (0, 0)),
        shuffle=(param.shuffle, False),
        rand_skip=(param.rand_skip, 0),
    )
    return _batches(layer, examples)


@LOADERS("HDF5Data")
def hdf5(layer: Any) -> str:
    return call(
        "hdf5_batches",
        located(layer.paths, layer.param.source),
        list(layer.spec.top),
        size=(layer.param.batch_size, None),
        **_prefixes(layer),
        shuffle=(layer.param.shuffle, False),
    )


@LOADERS("DummyData", "Input")
def filled(layer: Any) -> str:
    fillers = getattr(layer, "fillers", [FillerParameter()] * len(layer.shapes))
    functions = [Source(f"lambda top: {filler_call(filler, 'top')}") for filler in fillers]
    return call("filled_batches", *zip(layer.shapes, functions, strict=True))
