"""Boxes as a crop or a resize_param leaves them, and back in the pixels of their image."""

from typing import Any

import numpy as np

from caffelike.errors import require
from caffelike.forks.ssd.data.records import BOX
from caffelike.formats.blobs import Array

f32 = np.float32
Size = tuple[int, int]  # Height and width.


def box(*corners: Any) -> Array:
    return np.array(corners, f32)


def extent(height: float | f32, width: float | f32) -> Array:
    return box(width, height, width, height)


def areas(boxes: Array, edge: int = 0) -> Array:
    """With an `edge` of 1, a box includes its last pixel. One that is inside out has no area."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return np.where((sides < 0).any(-1), f32(0), (sides + edge).prod(-1))


def intersections(first: Array, second: Array) -> Array:
    """Inside out where the boxes are apart."""
    near = np.maximum(first[..., :2], second[..., :2])
    return np.concatenate([near, np.minimum(first[..., 2:], second[..., 2:])], -1)


def within(window: Array, boxes: Array) -> Array:
    """As shares of the window, and clipped to it."""
    corner, sides = window[[0, 1, 0, 1]], (window[2:] - window[:2])[[0, 1, 0, 1]]
    shares: Array = ((boxes - corner) / sides).clip(0, 1)
    return shares


def cropped(objects: Array, window: Array, transform: Any) -> Array:
    """Those that reach into the window, and that the emit_constraint keeps."""
    boxes, rule = objects[:, BOX], transform.emit_constraint
    moved = objects.copy()
    moved[:, BOX] = within(window, boxes)
    kept = areas(moved[:, BOX]) > 0
    if rule.emit_type == rule.MIN_OVERLAP:
        with np.errstate(invalid="ignore"):
            kept &= areas(intersections(boxes, window)) / areas(boxes) > rule.emit_overlap
    elif transform.HasField("emit_constraint"):
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        kept &= ((window[:2] <= centres) & (centres <= window[2:])).all(1)
    return moved[kept]


def fitted(size: Size, param: Any) -> tuple[f32, f32]:
    """The height and width to which a resize_param brings the picture, before any padding."""
    height, width, aspect = f32(param.height), f32(param.width), f32(size[1]) / f32(size[0])
    if param.resize_mode == param.WARP:
        return height, width
    is_small = param.resize_mode == param.FIT_SMALL_SIZE
    keeps_width = aspect < width / height if is_small else aspect > width / height
    return (width / aspect, width) if keeps_width else (height, aspect * height)


def _padding(size: Size, param: Any) -> Array:
    return (extent(param.height, param.width) - extent(*fitted(size, param))) / 2


def resized(boxes: Array, size: Size, param: Any) -> Array:
    new, padding = extent(*fitted(size, param)), extent(0, 0)
    if param.resize_mode == param.FIT_LARGE_SIZE_AND_PAD:
        new, padding = extent(param.height, param.width), _padding(size, param)
    pixels = boxes * extent(*size) * (new - 2 * padding) / extent(*size)
    shares: Array = (padding + pixels.clip(0, new)) / new
    return shares


def has_own_scale(param: Any) -> bool:
    """Whether boxes are shares of height_scale and width_scale, and not of the image."""
    return bool(
        param.resize_mode == param.FIT_SMALL_SIZE and param.height_scale and param.width_scale
    )


def rescaled(boxes: Array, size: Size, window: Array, param: Any) -> Array:
    scale = extent(param.height_scale, param.width_scale)
    seen = extent(*fitted(size, param)) * (window[2:] - window[:2])[[0, 1, 0, 1]]
    require((seen >= scale).all(), "it is smaller than resize_param's height_scale or width_scale")
    shares: Array = boxes * seen / scale
    return shares


def in_pixels(boxes: Array, size: Size, param: Any) -> Array:
    """From the net's input back to the image, whose `size` the resize_param changed."""
    whole = extent(*size)
    unit = extent(param.height_scale, param.width_scale) if has_own_scale(param) else whole
    if param.resize_mode == param.FIT_LARGE_SIZE_AND_PAD:
        margins = _padding(size, param) / extent(param.height, param.width)
        boxes = within(box(*margins[:2], *1 - margins[2:]), boxes)
    pixels: Array = (boxes * unit).clip(0, whole)
    return pixels
