"""A detector's boxes and a segmenter's mask in an image's own pixels, and drawn on it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from caffelike.data import Image, images, labels
from caffelike.data.preparation import Preparation
from caffelike.data.preprocessing import Preprocessing
from caffelike.errors import error_context, require
from caffelike.experiments.prediction import Classifies
from caffelike.forks.ssd.data import label_maps
from caffelike.formats.blobs import Array, Shape

Mask = NDArray[np.uint8 | np.uint16]
ENDINGS = {"mask": ".mask.png", "picture": ".drawn.jpg"}


def _has_boxes(shape: Shape) -> bool:
    return len(shape) == 4 and (*shape[:2], shape[3]) == (1, 1, 7)


def is_drawn(shape: Shape) -> bool:
    """Whether an output of this shape holds boxes, or a map of scores."""
    return len(shape) == 4 and math.prod(shape[2:]) > 1


def for_image(output: Array, preparation: Preparation, file: str) -> Array:
    """The boxes or scores without the input's padding, and turned back if it was transposed."""
    has_boxes = _has_boxes(output.shape)
    if preparation.padding:
        inside = np.isfinite(replace(preparation, padding=(np.nan,)).of_file(file)[0, 0])
        x, y, w, h = cv2.boundingRect(inside.view(np.uint8)) / np.tile(inside.shape[::-1], 2)
        if has_boxes:
            output = (output - [0, 0, 0, x, y, x, y]) / [1, 1, 1, w, h, w, h]
        else:  # The scores may be coarser than the input.
            size = output.shape[:1:-1]
            cells = cv2.resize(inside.astype(np.float32), size, interpolation=cv2.INTER_AREA)
            rows, columns = (cells.max(axis) >= cells.max() / 2 for axis in (1, 0))
            output = output[:, :, rows][..., columns]
    if "transposed" in preparation.options:
        return output[..., [0, 1, 2, 4, 3, 6, 5]] if has_boxes else output.swapaxes(2, 3)
    return output


def uncropped(preprocessing: Preprocessing, shape: Shape) -> Preprocessing:
    """The whole image is resized to the input, and so is a mean image."""
    mean = preprocessing.mean
    if preprocessing.mean_size:
        mean = images.resize(preprocessing.mean_values(), *shape[1:])
    return replace(preprocessing.without("central square"), mean=mean, resize=shape[1:])


def class_names(model: Classifies, file: str | None, found: Preprocessing) -> dict[int, str]:
    if not file:
        return dict(enumerate(found.labels or ()))
    if _has_boxes(model.output_shape):
        return label_maps.read_names(file, model.detected)
    planes = model.output_shape[1]
    return dict(enumerate(labels.read_names(file, planes) if planes > 1 else labels.read_map(file)))


def stems(files: Sequence[str], folder: str) -> list[str]:
    """How the names of each file's outputs begin. Files of one name stay in their subfolders."""
    whole = list(map(os.path.abspath, files))
    root = os.path.commonpath(list(map(os.path.dirname, whole)))
    found = [os.path.join(folder, os.path.relpath(file, root)) for file in whole]
    inputs = set(map(os.path.realpath, files))
    for output in map("".join, product(found, ENDINGS.values())):
        require(os.path.realpath(output) not in inputs, f"{output} is an input; give another -o")
    return found


def draw(
    file: str, output: Array, threshold: float, names: Mapping[int, str]
) -> tuple[list[Any], dict[str, bytes]]:
    """The boxes, or each class's share of the pixels; and the files, by the keys of ENDINGS."""
    image = images.read(file, colour=True)
    with error_context(file):
        require(len(output) == 1, f"the output has {len(output)} items for one image")
        require(not np.isnan(output).any(), "the net's output holds NaN")
        if _has_boxes(output.shape):
            boxes = _boxes_in(output, image.shape[1:], threshold, names)
            return boxes, {"picture": images.encode(_with_boxes(image, boxes), "jpg")}
        mask = _mask_of(output[0], image.shape[1:], threshold)
    shares = np.bincount(mask.ravel()) / mask.size
    entries = [
        {"index": at, "label": names.get(at, str(at)), "share": float(shares[at])}
        for at in np.argsort(-shares, kind="stable").tolist()
        if shares[at]
    ]
    picture = images.encode(_with_mask(image, mask), "jpg")
    return entries, {"mask": images.encode(mask[None], "png"), "picture": picture}


def _boxes_in(output: Array, size: Shape, threshold: float, names: Mapping[int, str]) -> list[Any]:
    """By falling score, from rows of (image, class, score, corners from 0 to 1)."""
    rows = output.reshape(-1, 7)
    rows = rows[(rows[:, 1] >= 0) & (rows[:, 2] >= threshold)]
    rows = rows[np.argsort(-rows[:, 2], kind="stable")]
    corners = rows[:, 3:].clip(0, 1) * np.tile(size[::-1], 2)
    return [
        {"index": int(at), "label": names.get(at, str(int(at))), "score": score, "box": box}
        for (at, score), box in zip(rows[:, 1:3].tolist(), corners.round(2).tolist(), strict=True)
    ]


def _mask_of(scores: Array, size: Shape, threshold: float) -> Mask:
    """Each pixel's class. A single plane holds an ArgMax's classes, or a probability."""
    if len(scores) == 1 and (scores % 1 == 0).all() and scores.min() >= 0:
        mask = images.resize(scores, size[0], size[1], cv2.INTER_NEAREST_EXACT)[0]
    elif len(scores) == 1:
        require(
            0 <= scores.min() <= scores.max() <= 1,
            "the net's one plane holds neither classes nor probabilities; "
            "if those are logits, end the net with a Sigmoid",
        )
        mask = images.resize(scores, *size)[0] >= threshold
    else:
        # A plane at a time, since all of them at a photograph's size may not fit into memory.
        mask, best = np.zeros(size, np.uint16), np.full(size, -np.inf, np.float32)
        for label, plane in enumerate(scores):
            resized = images.resize(plane[None], *size)[0]
            mask[resized > best] = label
            np.maximum(best, resized, out=best)
    labelled: Mask = mask.astype(np.uint8 if max(mask.max(), len(scores) - 1) < 256 else np.uint16)
    return labelled


def _with_boxes(image: Image, boxes: Sequence[Any]) -> Image:
    canvas = np.ascontiguousarray(image.transpose(1, 2, 0))
    width = max(1, round(min(canvas.shape[:2]) / 300))
    for found in reversed(boxes):
        left, top, right, bottom = map(round, found["box"])
        colour = _palette(found["index"] + 1)[-1].tolist()
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, 2 * width)
        text, font = f"{found['label']} {found['score']:.2f}", cv2.FONT_HERSHEY_SIMPLEX
        (length, height), below = cv2.getTextSize(text, font, width / 2, width)
        cv2.rectangle(canvas, (left, top), (left + length, top + height + below), colour, -1)
        cv2.putText(canvas, text, (left, top + height), font, width / 2, (255, 255, 255), width)
    return canvas.transpose(2, 0, 1)


def _with_mask(image: Image, mask: Mask) -> Image:
    colours = _palette(int(mask.max()) + 1)[mask].transpose(2, 0, 1)
    blended: Image = image // 2 + colours // 2
    return blended


def _palette(count: int) -> Image:
    """PASCAL VOC's colours in BGR: a label's bits go to red, green and blue in turn."""
    bits = np.arange(count)[:, None, None] >> np.arange(24).reshape(8, 3) & 1
    colours: Image = (bits << np.arange(7, -1, -1)[:, None]).sum(1)[:, ::-1].astype(np.uint8)
    return colours
