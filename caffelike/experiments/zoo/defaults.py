"""The choices that the data makes, where the user has made none."""

import math
import os
from typing import Any

from caffelike import glog
from caffelike.data import labels
from caffelike.data.contents import Contents, read_contents
from caffelike.data.database import backends_of
from caffelike.errors import error_context, require
from caffelike.experiments.zoo.design import Design
from caffelike.formats.blobs import Shape, describe

# CIFAR padded to 40 is cropped to 32, and ImageNet's 256 to 224. Larger images are taken whole.
_MOST_CROPPED = 1.3
# Rather than take more test batches that are tiny, a test counts a few of its images twice.
_LEAST_TEST_BATCH, _MOST_TINY_BATCHES = 8, 500


def fit_to_data(published: Design, choices: dict[str, Any]) -> dict[str, Any]:
    """Return `choices` with those added that follow from the sources that are there."""
    sources = {part: choices.get(part, getattr(published, part)) for part in ("train", "test")}
    labels.require_agreement((source, "label") for source in sources.values())
    sources = {part: path for part, path in sources.items() if os.path.exists(path)}
    kinds = (kind for path in sources.values() for kind in backends_of(path))
    backend = choices.get("backend") or next(kinds, published.backend)
    found: dict[str, Contents] = {}
    for part, path in sources.items():
        with error_context(f"--{part}"):
            found[part] = read_contents(path, backend)
    if not found:
        return choices
    fitted = choices | {"backend": backend, "classes": _classes(published, choices, found)}
    shapes: set[Shape] = {x for each in found.values() for x in each.shapes if len(x) == 3}
    if shapes:
        crops = choices.get("crop", published.crop) and backend != "hdf5"
        fitted["input_size"] = _input_size(published, choices.get("input_size"), crops, shapes)
    if "test" in found:
        fitted["test_images"] = count = found["test"].records
        fitted.setdefault("test_batch_size", _test_batch(count, published.test_batch_size))
    return fitted


def _classes(published: Design, choices: dict[str, Any], found: dict[str, Contents]) -> int:
    seen = max(each.classes for each in found.values())
    if "classes" in choices:
        given: int = choices["classes"]
        require(given >= seen, f"--classes is {given}, but the data has {seen}")
        return given
    if "train" in found and found["train"].has_all_classes:
        require(seen > 1, "the data has only one class; give --classes")
        return seen
    # Labels that were not read may be higher.
    classes = max(seen, published.classes)
    glog.warn(f"Taking {classes} classes, as not all training labels were read; see --classes")
    return classes


def _input_size(published: Design, given: Shape | None, crops: bool, shapes: set[Shape]) -> Shape:
    listed = ", ".join(map(describe, sorted(shapes)[:3]))
    channels, height, width = smallest = tuple(map(min, zip(*shapes, strict=True)))
    side = published.input_size[1]
    if given:
        size = given if len(given) == 3 else (channels, *(given * 2)[:2])
    elif crops and len(shapes) > 1:
        size = (channels, *[min(side, height, width)] * 2)
    elif crops and side <= min(height, width) <= side * _MOST_CROPPED:
        size = (channels, side, side)
    else:
        size = smallest
    is_cropped = crops and size[1] == size[2] <= min(height, width)
    fits = all(shape == size or (is_cropped and shape[0] == size[0]) for shape in shapes)
    require(
        fits,
        f"the data is {listed}, which cannot give an input of {describe(size)}; "
        "convert-imageset makes one size with --resize_height and --resize_width",
    )
    return size


def _test_batch(count: int, batch: int) -> int:
    """A divisor counts each image once. A test pass needs less memory than training does."""

    def repeats_then_distance(size: int) -> tuple[int, float]:
        return -count % size, abs(math.log(size / batch))

    least = max(1, min(batch, _LEAST_TEST_BATCH, count // _MOST_TINY_BATCHES))
    return min(range(least, 2 * batch + 1), key=repeats_then_distance)
